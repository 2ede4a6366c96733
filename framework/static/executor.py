"""Runs Programs."""

from collections.abc import Mapping
from typing import Any

from framework.core.places import as_place
from framework.core.tensor import wrap
from framework.programs.mode import default_main_program
from framework.programs.program import Program
from framework.programs.scope import Scope, scope_guard


class Executor:
    """Runs Programs in one place: as generated code or, with `compile=False`, op by op."""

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
        """Run a Program, by default the main one, and return the fetched values as a flat list.

        `feed` maps the names of inputs to arrays; only those that the run needs must be fed. A
        fetch is a tensor, or the name of an input or a parameter. Every run also carries out the
        Program's updates, whatever is fetched, and a run that fails carries out none. Compiled code
        is always cached. `scope` is one of Paddle's, for a run on its parameters.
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
