"""Every op runs in the dtype of its operands, so mixed precision can only be off.

The options that tune it are accepted with it off, where they have no effect in Paddle either.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from framework.core.tensor import Tensor
from framework.optimizer import Optimizer

_LEVELS = ("O0", "OD", "O1", "O2")


def _refusal(caller: str, way_out: str) -> NotImplementedError:
    return NotImplementedError(
        f"amp.{caller}: primgrad has no automatic mixed precision. "
        f"Pass {way_out}, or cast tensors with astype."
    )


def _is_on(caller: str, level: str) -> bool:
    if level.upper() not in _LEVELS:
        raise ValueError(f"amp.{caller}: level must be one of {_LEVELS}, not {level!r}.")
    return level.upper() != "O0"


@contextmanager
def _unchanged() -> Iterator[None]:
    """Do nothing, as a context manager or as a decorator."""
    yield


def auto_cast(
    enable: bool = True,
    custom_white_list: Collection[str] | None = None,
    custom_black_list: Collection[str] | None = None,
    level: str = "O1",
    dtype: str = "float16",
    use_promote: bool = True,
) -> AbstractContextManager[None]:
    """Run a block or a function as it is. This needs `enable=False` or `level="O0"`."""
    if _is_on("auto_cast", level) and enable:
        raise _refusal("auto_cast", "enable=False")
    return _unchanged()


def decorate(
    models: Any,
    optimizers: Any = None,
    level: str = "O1",
    dtype: str = "float16",
    master_weight: bool | None = None,
    save_dtype: str | None = None,
    master_grad: bool = False,
    excluded_layers: Any = None,
) -> Any:
    """Return the models, with the optimizers if there are any, as they are.

    Level "O2", the only one at which Paddle casts the parameters, is an error.
    """
    if _is_on("decorate", level) and level.upper() == "O2":
        raise _refusal("decorate", 'level="O1"')
    return models if optimizers is None else (models, optimizers)


class GradScaler:
    """A loss scaler whose scale is 1, so its steps are the optimizer's. It needs `enable=False`."""

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 65536.0,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 2000,
        decr_every_n_nan_or_inf: int = 1,
        use_dynamic_loss_scaling: bool = True,
    ) -> None:
        if enable:
            raise _refusal("GradScaler", "enable=False")

    def is_enable(self) -> bool:
        """Say that losses are not scaled."""
        return False

    def scale(self, var: Tensor) -> Tensor:
        """Return the loss itself."""
        return var

    def unscale_(self, optimizer: Optimizer) -> None:
        """Leave the gradients as they are."""

    def step(self, optimizer: Optimizer) -> None:
        """Take the optimizer's step."""
        optimizer.step()

    def minimize(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Call the optimizer's `minimize`."""
        return optimizer.minimize(*args, **kwargs)

    def update(self) -> None:
        """Leave the scale at 1."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which is empty."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Keep the scale at 1, whatever scaler the state is from."""


def is_autocast_enabled(device_type: Any = None) -> bool:
    """Say that ops are not cast."""
    return False


def is_float16_supported(device: Any = None) -> bool:
    """Say that `auto_cast` cannot use float16. Tensors may have that dtype all the same."""
    return False


def is_bfloat16_supported(device: Any = None) -> bool:
    """Say that `auto_cast` cannot use bfloat16."""
    return False
