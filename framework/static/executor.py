"""Runs Programs."""

from collections.abc import Mapping
from typing import Any

from framework.core.places import as_place
from framework.core.tensor import wrap
from framework.programs.mode import default_main_program
from framework.programs.program import Program
from framework.programs.scope import Scope, scope_guard


class Executor:
    """Runs Programs.

    Args:
        place: Where they run. By default, the place that `set_device` chose.
        compile: Whether a Program runs as generated code. False interprets it op by op, which is
            the reference for compiled results.

    Example:
        >>> program = fw.static.Program()
        >>> with fw.static.program_guard(program):
        ...     x = fw.static.data("x", [None])
        ...     y = x * x + 1
        >>> fw.static.Executor().run(program, {"x": [1.0, 2.0]}, [y])
        [array([2., 5.], dtype=float32)]
    """

    def __init__(self, place: Any = None, compile: bool = True) -> None:
        self.place = as_place(place)
        self.compile = compile

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Any = None,
        *,
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = True,
    ) -> list[Any]:
        """Run a Program, and return the fetched values as a flat list.

        Every run also carries out the Program's updates, whatever is fetched. A run that fails
        carries out none.

        Args:
            program: By default, the main one.
            feed: An array for the name of each input that the run needs.
            fetch_list: Tensors of the Program, or the names of its inputs and parameters.
            scope: One of Paddle's scopes, for a run on its parameters.
            return_numpy: Whether the results are NumPy arrays. Otherwise they are tensors.
            use_program_cache: Ignored. Compiled code is always cached.
        """
        if scope is not None:
            with scope_guard(scope):
                return self.run(program, feed, fetch_list, return_numpy=return_numpy)
        program = default_main_program() if program is None else program
        if not isinstance(program, Program):
            raise TypeError(
                f"Executor.run: expected a fw.static.Program, got a {type(program).__name__}."
            )
        plan = program.plan(fetch_list, self.compile and not program.initialises)
        results = plan.run(feed, self.place, to_host=return_numpy)
        return results if return_numpy else list(map(wrap, results))

    def close(self) -> None:
        """Do nothing, as an Executor holds no resources: compiled code belongs to its Program."""
