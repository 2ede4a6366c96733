"""The static engine: build a Program once, and run it many times."""

from framework.programs.backward import append_backward, gradients
from framework.programs.mode import default_main_program, default_startup_program, program_guard
from framework.programs.mode import disable_static as disable_static
from framework.programs.mode import enable_static as enable_static
from framework.programs.mode import in_dynamic_mode as in_dynamic_mode
from framework.programs.program import Program, decompose
from framework.static import nn
from framework.static.checkpoints import load, load_program_state, save, set_program_state
from framework.static.executor import Executor
from framework.static.inference import load_inference_model, save_inference_model
from framework.static.inputs import InputSpec, data

__all__ = [
    "Executor",
    "InputSpec",
    "Program",
    "append_backward",
    "data",
    "decompose",
    "default_main_program",
    "default_startup_program",
    "gradients",
    "load",
    "load_inference_model",
    "load_program_state",
    "nn",
    "program_guard",
    "save",
    "save_inference_model",
    "set_program_state",
]
