"""The static engine: build a Program once, and run it many times."""

from framework.static import nn
from framework.static.backward import append_backward, gradients
from framework.static.executor import Executor
from framework.static.inference import load_inference_model, save_inference_model
from framework.static.inputs import InputSpec, data
from framework.static.mode import default_main_program, default_startup_program, program_guard
from framework.static.mode import disable_static as disable_static
from framework.static.mode import enable_static as enable_static
from framework.static.mode import in_dynamic_mode as in_dynamic_mode
from framework.static.mode import static_program as static_program
from framework.static.mode import training_flag as training_flag
from framework.static.parameters import make_parameter as make_parameter
from framework.static.program import Program, decompose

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
    "load_inference_model",
    "nn",
    "program_guard",
    "save_inference_model",
]
