"""Layers that only remember the settings of a function."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from framework.nn.layer import Layer


class FunctionLayer(Layer):
    """A layer that calls one function with the settings that it was constructed with.

    `class ELU(FunctionLayer, function=F.elu)` takes the arguments that follow the function's first
    `inputs`. Each becomes an attribute, so names and defaults are stated once, on the function.
    """

    _function: ClassVar[Callable[..., Any]]
    _settings: ClassVar[inspect.Signature]

    def __init_subclass__(
        cls, function: Callable[..., Any] | None = None, inputs: int = 1, **options: Any
    ) -> None:
        super().__init_subclass__(**options)
        if function is not None:
            cls._function = staticmethod(function)
            settings = list(inspect.signature(function).parameters.values())[inputs:]
            cls._settings = inspect.Signature(
                [setting for setting in settings if setting.name != "training"]
            )
            cls.__signature__ = cls._settings  # type: ignore[attr-defined]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        kwargs.pop("inplace", None)  # It only saves memory, and tensors are values.
        try:
            bound = self._settings.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}{self._settings}: {error}") from None
        bound.apply_defaults()
        vars(self).update(bound.arguments)

    def forward(self, *inputs: Any, **more: Any) -> Any:
        settings = {name: getattr(self, name) for name in self._settings.parameters}
        return type(self)._function(*inputs, **settings, **more)
