"""Layers that only remember the settings of a function."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from framework.nn.layer import Layer


class FunctionLayer(Layer):
    """A layer that calls one function with the settings that it was constructed with.

    `class ELU(FunctionLayer, function=F.elu)` takes the arguments that follow the function's first
    `inputs`. Each becomes an attribute, so names and defaults are stated once, on the function.
    Where the layer takes fewer of them, or another order, `settings` names them. A `training`
    argument gets the layer's mode.
    """

    _function: ClassVar[Callable[..., Any]]
    _settings: ClassVar[inspect.Signature]
    _takes_training: ClassVar[bool]

    def __init_subclass__(
        cls,
        function: Callable[..., Any] | None = None,
        inputs: int = 1,
        settings: str = "",
        **options: Any,
    ) -> None:
        super().__init_subclass__(**options)
        if function is None:
            return
        cls._function = staticmethod(function)
        parameters = inspect.signature(function).parameters
        cls._takes_training = "training" in parameters
        if settings:
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            taken = [parameters[name].replace(kind=kind) for name in settings.split()]
        else:
            taken = [each for each in list(parameters.values())[inputs:] if each.name != "training"]
        cls._settings = inspect.Signature(taken)
        cls.__signature__ = cls._settings  # type: ignore[attr-defined]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        if "inplace" not in self._settings.parameters:
            kwargs.pop("inplace", None)  # This is torch's, where it only saves memory.
        try:
            bound = self._settings.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}{self._settings}: {error}") from None
        bound.apply_defaults()
        vars(self).update(bound.arguments)

    def forward(self, *inputs: Any, **more: Any) -> Any:
        # A layer from an older pickle lacks the settings that were added since.
        settings = {
            name: getattr(self, name, setting.default)
            for name, setting in self._settings.parameters.items()
        }
        if self._takes_training:
            settings["training"] = self.training
        return type(self)._function(*inputs, **settings, **more)
