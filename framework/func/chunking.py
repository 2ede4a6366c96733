"""Maps a function over a batch, a chunk at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import prim
from framework.control.functions import scan
from framework.core.random import STATE
from framework.core.tensor import Tensor, wrap
from prim.dims import Size, max_size
from prim.layout import reshaped
from prim.value import Value

# Takes some stacks and their length. Returns results, which are stacks of that length or shared.
Mapper: TypeAlias = Callable[[Sequence[Value], Size], Sequence[Value]]


class Chunks(NamedTuple):
    """A batch of `size` examples, taken `chunk_size` at a time."""

    size: Size
    chunk_size: int
    same_draws: bool

    def map(
        self, mapper: Mapper, stacks: Sequence[Value], is_shared: Callable[[int], bool]
    ) -> list[Value]:
        """Apply `mapper` in a `scan`, and then to the last chunk, which may be shorter.

        `is_shared(k)` says, once `mapper` has run, whether all examples share its result `k`.
        """
        # With the last chunk always apart, a shared result has a value even if the scan is empty.
        count = max_size(self.size - 1, 0) // self.chunk_size
        whole = count * self.chunk_size
        first_state = wrap(STATE.value) if self.same_draws else None

        def apply(pieces: Sequence[Value], length: Size) -> Sequence[Value]:
            if first_state is not None:
                STATE.rebind(first_state.value)
            return mapper(pieces, length)

        def step(_: None, pieces: list[Tensor]) -> tuple[None, dict[int, Tensor]]:
            results = apply([piece.value for piece in pieces], self.chunk_size)
            return None, {k: wrap(x) for k, x in enumerate(results) if not is_shared(k)}

        chunks = [
            reshaped(_rows(x, 0, whole), (count, self.chunk_size, *x.shape[1:])) for x in stacks
        ]
        _, stacked = scan(step, None, list(map(wrap, chunks)), length=count)  # type: ignore[arg-type]
        rest = self.size - whole
        results = list(apply([_rows(x, whole, rest) for x in stacks], rest))
        for k, stack in stacked.items():
            earlier = reshaped(stack.value, (whole, *stack.value.shape[2:]))
            results[k] = prim.concat(earlier, results[k], axis=0)
        return results


def _rows(x: Value, start: Size, size: Size) -> Value:
    return prim.slice_axis(x, axis=0, start=start, size=size, step=1)
