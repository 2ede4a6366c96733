"""`vmap`, and the reading of `in_axes` and `out_axes` that `pmap` shares."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import prim
from framework import tree
from framework.calculus.batching import Batched, unbatch
from framework.core.mapped_axes import MappedAxis, mapping
from framework.core.tensor import Tensor
from framework.func.arguments import (
    Function,
    is_int,
    is_numeric,
    numeric_leaves,
    tensors,
    transformed,
)
from framework.func.chunking import Chunks
from framework.func.scope import Scope
from framework.ops.arguments import as_argument
from prim.dims import Size, as_size, may_equal
from prim.dtypes import int64
from prim.errors import ShapeError
from prim.layout import move_axis
from prim.value import Value


class MappedArguments:
    """The leaves of a call's arguments.

    `stacks` holds the mapped ones by their number, each with its mapped axis in front.
    """

    def __init__(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        in_axes: Any,
        axis_size: Size | None,
    ) -> None:
        self._args = args
        self.leaves, self._structure = tree.flatten((tuple(args), kwargs))
        prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes = leaf_axes(f"{name}: in_axes", prefix, tuple(args), "args")
        axes += [0] * len(tree.leaves(kwargs))
        self._name = name
        self.stacks: dict[int, Value] = {}
        for k, (leaf, axis) in enumerate(zip(self.leaves, axes, strict=True)):
            if axis is None:
                continue
            if not is_numeric(leaf):
                raise TypeError(
                    f"{name}: {self._path(k)} is a {type(leaf).__name__}, "
                    "which cannot be mapped over."
                )
            value = as_argument(leaf)
            if not -value.ndim <= axis < value.ndim:
                raise ShapeError(
                    f"{name}: {self._path(k)} has shape {list(value.shape)}, so it has no axis "
                    f"{axis} to map over. To share it, pass it by position with None in in_axes."
                )
            self.stacks[k] = move_axis(value, int(axis), 0)
        self.size = self._common_size(axis_size)

    def with_stacks(self, stacks: Sequence[Value]) -> Self:
        """Make a copy with other values in place of the mapped leaves."""
        other = copy.copy(self)
        other.stacks = dict(zip(self.stacks, stacks, strict=True))
        return other

    def rebuilt(self, replaced: dict[int, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Rebuild the arguments with some leaves replaced. One with no such leaf is not copied."""
        leaves = [replaced.get(k, leaf) for k, leaf in enumerate(self.leaves)]
        args, kwargs = tree.unflatten(self._structure, leaves)

        def same(old: Any, new: Any) -> bool:
            return all(a is b for a, b in zip(tree.leaves(old), tree.leaves(new), strict=True))

        pairs = zip(self._args, args, strict=True)
        return [old if same(old, new) else new for old, new in pairs], kwargs

    def admitted(
        self, scope: Scope, examples: Mapping[int, Value]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Rebuild the arguments for a call inside `scope`, with `examples` as mapped leaves."""
        shared = {
            k: x.value
            for k, x in enumerate(self.leaves)
            if isinstance(x, Tensor) and not x.stop_gradient
        }
        return self.rebuilt({k: scope.admit(value) for k, value in {**shared, **examples}.items()})

    def _common_size(self, axis_size: Size | None) -> Size:
        sizes = {k: stack.shape[0] for k, stack in self.stacks.items()}
        if axis_size is None and not sizes:
            raise ValueError(
                f"{self._name}: no argument is mapped. Map one in in_axes, or give axis_size."
            )
        size = next(iter(sizes.values())) if axis_size is None else as_size(axis_size)
        if not all(may_equal(size, other) for other in sizes.values()):
            found = [f"{self._path(k)} has {other}" for k, other in sizes.items()]
            found += [] if axis_size is None else [f"axis_size is {axis_size}"]
            raise ShapeError(
                f"{self._name}: the mapped axes must have one size, but {', '.join(found)}."
            )
        return size

    def _path(self, k: int) -> str:
        args, kwargs = map(tree.paths, self._structure.children)
        return f"args{args[k]}" if k < len(args) else f"kwargs{kwargs[k - len(args)]}"


def leaf_axes(what: str, axes: Any, values: Any, called: str) -> list[int | None]:
    """List the axis for each leaf of `values`, from an int, None, or a prefix tree of those."""

    def is_none(node: Any) -> bool:
        return node is None

    if not all(axis is None or is_int(axis) for axis in tree.leaves(axes, is_none)):
        raise TypeError(f"{what} must hold only ints and None, but is {axes!r}.")
    if axes is None or is_int(axes):
        return [axes] * len(tree.leaves(values))
    spread = tree.broadcast(axes, values, is_none, f"{what} {axes!r} does not fit: {called}")
    return tree.flatten_up_to(tree.structure(values), spread)


def placed(name: str, stack: Value, axis: int) -> Value:
    """Move the first axis of a stack of results to where `out_axes` asks."""
    if not -stack.ndim <= axis < stack.ndim:
        raise ShapeError(
            f"{name}: out_axes {axis} is out of range for results of shape {list(stack.shape[1:])}."
        )
    return move_axis(stack, 0, int(axis))


def call_batched(
    name: str, fun: Function, arguments: MappedArguments, axis: MappedAxis
) -> tuple[Any, int]:
    """Call `fun` on all the examples at once.

    Returns its result, whose tensors may be `Batched`, and the level of that batch.
    """
    positions = prim.iota(size=axis.size, dtype=int64)
    with Scope(name) as scope, mapping(axis, Batched(positions, scope.level)):
        examples = {k: Batched(stack, scope.level) for k, stack in arguments.stacks.items()}
        args, kwargs = arguments.admitted(scope, examples)
        leaves, structure = numeric_leaves(f"{name}: the function's result", fun(*args, **kwargs))
        return tensors(structure, [scope.release(leaf) for leaf in leaves]), scope.level


def vmap(
    fun: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable = None,
    axis_size: int | None = None,
    randomness: str = "different",
    chunk_size: int | None = None,
) -> Function:
    """Make a function that applies `fun` to each slice of its arguments, each op only once.

    Args:
        fun: A function of one example.
        in_axes: The axis to map over, None for a value that all examples share, or a tree of
            those that mirrors the positional arguments. Keyword arguments are mapped along axis 0.
        out_axes: Where the examples go in the results, in the same forms.
        axis_name: The name by which collectives refer to this axis.
        axis_size: The number of examples, needed only if no argument is mapped.
        randomness: Whether random ops draw "different" values for each example, or the "same".
        chunk_size: How many examples to take at a time, to bound the memory that `fun` needs.

    Example:
        >>> rows, weights = fw.to_tensor([[1.0, 2.0], [3.0, 4.0]]), fw.to_tensor([10.0, 1.0])
        >>> fw.func.vmap(fw.dot, in_axes=(0, None))(rows, weights).tolist()
        [12.0, 34.0]
    """
    if randomness not in ("different", "same"):
        raise ValueError(f'vmap: randomness must be "different" or "same", not {randomness!r}.')
    if chunk_size is not None and (not is_int(chunk_size) or chunk_size < 1):
        raise ValueError(f"vmap: chunk_size must be a positive int or None, not {chunk_size!r}.")
    if chunk_size is not None and axis_name is not None:
        raise ValueError(
            "vmap: a collective needs all the examples, so axis_name excludes chunk_size."
        )

    @transformed("vmap", fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments = MappedArguments("vmap", args, kwargs, in_axes, axis_size)
        size = arguments.size
        structure: Any = None
        axes: list[int | None] = []

        def stack_results(stacks: Sequence[Value], length: Size) -> list[Value]:
            nonlocal structure, axes
            mapped_axis = MappedAxis(axis_name, length, "vmap", randomness == "different")
            result, level = call_batched("vmap", fun, arguments.with_stacks(stacks), mapped_axis)
            leaves, structure = tree.flatten(result)
            axes = leaf_axes("vmap: out_axes", out_axes, result, "the result")
            for k, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
                if axis is None and type(leaf.value) is Batched and leaf.value.level == level:
                    path = tree.paths(structure)[k]
                    raise ValueError(
                        f"vmap: out_axes is None for the result{path}, but it differs between "
                        "examples."
                    )
            pairs = zip((leaf.value for leaf in leaves), axes, strict=True)
            return [x if axis is None else unbatch(x, level, length) for x, axis in pairs]

        stacks = list(arguments.stacks.values())
        if chunk_size is None or (isinstance(size, int) and size <= chunk_size):
            results = stack_results(stacks, size)
        else:
            chunks = Chunks(size, int(chunk_size), same_draws=randomness == "same")
            results = chunks.map(stack_results, stacks, lambda k: axes[k] is None)
        pairs = zip(results, axes, strict=True)
        return tensors(
            structure, [x if axis is None else placed("vmap", x, axis) for x, axis in pairs]
        )

    return mapped
