"""Stores the inference part of a Program in a file, and loads it again."""

from typing import Any

from framework.core import tree
from framework.core.levels import innermost
from framework.core.tensor import stored
from framework.dygraph import enable_grad
from framework.dygraph.grad import tensor_list
from framework.programs.mode import program_guard
from framework.programs.program import Program
from framework.programs.stored_models import apply_model, stored_ops
from framework.static.freezing import freeze_program
from framework.storage.files import File
from framework.storage.model import read_model, write_model
from prim.shapes import type_of


def save_inference_model(
    path_prefix: File,
    feed_vars: Any,
    fetch_vars: Any,
    executor: Any = None,
    program: Program | None = None,
    *,
    clip_extra: bool = True,
    skip_prune_program: bool = False,
) -> None:
    """Store what computes `fetch_vars` from `feed_vars`, with today's parameters.

    The model acts as `clone(for_test=True)` does. The file is `path_prefix` + ".pgmodel".
    `program` is by default the one that the fetches belong to. `executor` is not needed,
    and Paddle's last two options change nothing.
    """
    feeds = tensor_list("save_inference_model: feed_vars", feed_vars, allow_empty=True)
    fetches = tensor_list("save_inference_model: fetch_vars", fetch_vars)
    if program is None:
        graphs = [getattr(innermost(stored(x)), "graph", None) for x in (*fetches, *feeds)]
        program = next((graph for graph in graphs if isinstance(graph, Program)), None)
    if not isinstance(program, Program):
        raise TypeError(
            "save_inference_model: these are not the values of a Program. "
            "For a layer, use fw.jit.save."
        )
    write_model(path_prefix, freeze_program(program, feeds, fetches), stored_ops())


def load_inference_model(path_prefix: File, executor: Any = None) -> list[Any]:
    """Load and verify a stored model, as `[program, feed_names, fetch_targets]`.

    The Program is ready to run: it needs no startup Program.
    """
    model = read_model(path_prefix, stored_ops())
    program = Program()
    with program_guard(program), enable_grad():
        inputs = [
            program.declare(name, type_of(symbol))
            for name, symbol in zip(model.inputs, model.graph.inputs, strict=False)
        ]
        fetches, _ = tree.flatten(apply_model(model, inputs))
    return [program, list(model.inputs), fetches]
