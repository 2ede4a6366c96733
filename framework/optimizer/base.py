"""What all optimizers share: parameter groups, their options, and the learning rate."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, Self, TypeAlias

from framework.core.host_state import guarded
from framework.core.program import current_program
from framework.core.tensor import Tensor
from framework.dygraph.accumulation import clear_gradient
from framework.optimizer import snapshots
from framework.optimizer.checks import non_negative, require_outside_trace
from framework.optimizer.clipping import ClipGradBase
from framework.optimizer.decay import Decay, as_decay
from framework.optimizer.lr import LR_SCALE, LRScheduler
from prim.errors import user_line

Group: TypeAlias = dict[str, Any]
Parameters: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]] | None
LearningRate: TypeAlias = float | LRScheduler
WeightDecay: TypeAlias = float | Decay | None

# Options under torch's names would otherwise sit in a group and do nothing.
_TORCH_NAMES = {"lr": "learning_rate", "eps": "epsilon", "betas": "beta1 and beta2", "alpha": "rho"}
_ARGUMENT_ORDER_HINT = (
    "The rate comes first, as in Adam(learning_rate=0.01, parameters=net.parameters())."
)


class _EditableGroup(dict[str, Any]):
    """A group that refuses edits during a trace: later calls would not repeat them."""

    def __setitem__(self, name: str, value: Any) -> None:
        require_outside_trace("Editing a parameter group")
        super().__setitem__(name, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        require_outside_trace("Editing a parameter group")
        super().update(*args, **kwargs)


class _PaddleAttribute:
    """A private attribute that subclasses written for Paddle read. One that they set hides it."""

    def __init__(self, read: Callable[["Optimizer"], Any]) -> None:
        self._read = read

    def __get__(self, optimizer: "Optimizer | None", owner: type | None = None) -> Any:
        return self if optimizer is None else self._read(optimizer)


def _from_paddle_form(
    learning_rate: LearningRate,
    parameters: Parameters = None,
    weight_decay: WeightDecay = None,
    grad_clip: ClipGradBase | None = None,
    name: str | None = None,
) -> tuple[Parameters, Group]:
    as_decay(weight_decay)
    options = {"learning_rate": learning_rate, "weight_decay": weight_decay, "grad_clip": grad_clip}
    return parameters, options


def _also_in_paddle_form(initialise: Callable[..., None]) -> Callable[..., None]:
    """Let `Optimizer.__init__` take Paddle's arguments, in which the learning rate comes first."""

    @functools.wraps(initialise)
    def either_form(self: "Optimizer", *args: Any, **kwargs: Any) -> None:
        if "learning_rate" in kwargs or (args and isinstance(args[0], Real | LRScheduler)):
            initialise(self, *_from_paddle_form(*args, **kwargs))
        else:
            initialise(self, *args, **kwargs)

    return either_form


class Optimizer:
    """The base of every optimizer.

    Most of those that need no closure share these arguments:

    - `learning_rate` is a number, or a scheduler from `fw.optimizer.lr`.
    - `parameters` lists the tensors to train, or groups of them: dicts with `params` and any
      options of their own. In a static Program, `minimize` can find them itself.
    - `grad_clip` is one of `fw.nn.ClipGradBy*`, and is applied first.
    - `weight_decay` is then added to the gradient: a number or `fw.regularizer.L2Decay` adds a
      multiple of the parameter, and `L1Decay` a multiple of its sign.
    - `maximize=True` climbs the gradient.

    A subclass with a `step` of its own passes the two arguments below, or Paddle's `learning_rate`,
    `parameters`, `weight_decay` and `grad_clip`.

    Args:
        parameters: As above.
        defaults: The options of a group that does not state its own.

    Attributes:
        param_groups: A list of dicts, each with `params`, `learning_rate` and every option. An edit
            applies from the next step, also inside a compiled one. A group's `learning_rate` is the
            rate itself; its optional `learning_rate_scale` multiplies that. Other keys are ignored.

    Example:
        >>> w = fw.to_tensor(0.0, stop_gradient=False)
        >>> optimizer = fw.optimizer.Adam(0.1, parameters=[w])
        >>> for _ in range(200):
        ...     ((w - 3) ** 2).backward()
        ...     optimizer.step()
        ...     optimizer.clear_grad()
        >>> round(w.item(), 3)
        3.0
    """

    _learning_rate = _PaddleAttribute(lambda self: self.param_groups[0]["learning_rate"])
    _grad_clip = _PaddleAttribute(lambda self: self.param_groups[0].get("grad_clip"))
    _parameter_list = _PaddleAttribute(lambda self: self._parameters())
    # Paddle has the parameters themselves here, unless it was given groups.
    _param_groups = _PaddleAttribute(
        lambda self: self.param_groups if self._was_given_groups else self._parameters()
    )
    _was_given_groups = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Python would only say that a keyword is unexpected, or that an argument was given twice.
        for name, ours in (_TORCH_NAMES | {"params": "parameters"}).items():
            if name in kwargs and cls.__init__.__module__.startswith("framework."):
                raise TypeError(
                    f"{cls.__name__} has no argument {name!r}; write {ours}. {_ARGUMENT_ORDER_HINT}"
                )
        return super().__new__(cls)

    @_also_in_paddle_form
    def __init__(self, parameters: Parameters, defaults: Group) -> None:
        self._defaults = defaults
        self.param_groups: list[Group] = []
        self._check(defaults)
        if parameters is None:
            if current_program() is None:
                raise ValueError(f"{type(self).__name__}: `parameters` is required in eager mode.")
            self.param_groups.append(_EditableGroup(params=[], **defaults))
            return
        listed = _as_ordered_list("parameters", parameters)
        if not listed:
            raise ValueError(f"{type(self).__name__}: `parameters` is empty.")
        self._was_given_groups = isinstance(listed[0], Mapping)
        groups = listed if self._was_given_groups else [{"params": listed}]
        for group in groups:
            self.add_param_group(group)
            _warn_of_ambiguous_rate(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a dict of `params` and options. Options left out are the constructor's."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError("A parameter group must be a dict with the key 'params'.")
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else _as_ordered_list("params", given)
        seen = set(self._parameters())
        for k, param in enumerate(params):
            if not isinstance(param, Tensor):
                raise TypeError(f"Parameter {k} must be a tensor, not {type(param).__name__}.")
            if not param.is_leaf:
                raise ValueError(
                    f"Parameter {k} is not a leaf: it was computed from other tensors. "
                    "Detach it first."
                )
            if param in seen:
                raise ValueError(f"Parameter {k} appears twice, in one group or in two.")
            seen.add(param)
        group = {"params": None, **self._defaults, **param_group} | {"params": params}
        self._check(group)
        self.param_groups.append(_EditableGroup(group))

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Update the parameters that have a gradient. Run `closure` first, and return its loss."""
        raise NotImplementedError

    def minimize(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameters: Iterable[Tensor] | None = None,
        no_grad_set: Iterable[Tensor] | None = None,
    ) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
        """Add the gradients of `loss` and a step to a static Program, so that every run trains.

        In eager code, only apply the gradients that are already there. `parameters` limits the step
        to those, and `no_grad_set` is held constant. `startup_program`, by default the default one,
        resets the optimizer's state when it initialises the parameters.

        Returns the new ops and the (parameter, gradient) pairs.
        """
        raise NotImplementedError(f"{type(self).__name__} has no minimize(); call step(closure).")

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Forget every gradient. A step skips a parameter that has had none since."""
        guarded("the optimizer's parameters", lambda: [*map(id, self._parameters())])
        for param in self._parameters():
            clear_gradient(param, set_to_zero)

    clear_gradients = clear_grad

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget every gradient. This is torch's name for `clear_grad`."""
        self.clear_grad(set_to_zero=not set_to_none)

    def get_lr(self) -> float:
        """Return the learning rate of the first group, before its `learning_rate_scale`."""
        self._require_learning_rate()
        return guarded("the learning rate", lambda: _unscaled_learning_rate(self.param_groups[0]))

    def set_lr(self, value: float) -> None:
        """Set the learning rate of every group."""
        if any(isinstance(group.get("learning_rate"), LRScheduler) for group in self.param_groups):
            raise RuntimeError(
                "set_lr: a scheduler sets this optimizer's learning rate; call its step() instead."
            )
        self._set_learning_rate(non_negative("learning_rate", value))

    def set_lr_scheduler(self, scheduler: LRScheduler) -> None:
        """Have `scheduler` set the learning rate of every group."""
        if not isinstance(scheduler, LRScheduler):
            raise TypeError(
                f"set_lr_scheduler: expected an LRScheduler, not {type(scheduler).__name__}."
            )
        self._set_learning_rate(scheduler)

    def state_dict(self) -> dict[str, Any]:
        """Copy the state and the options. Parameters are named by position across the groups."""
        return {"state": {}, "param_groups": snapshots.store_groups(self.param_groups)}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a snapshot. One that does not fit is refused, and nothing changes."""
        _, restore_groups = snapshots.read_groups(self, state_dict)
        if state_dict["state"]:
            raise ValueError("set_state_dict: the snapshot has another kind of optimizer's state.")
        restore_groups()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a snapshot. This is torch's name for `set_state_dict`."""
        self.set_state_dict(state_dict)

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _require_learning_rate(self) -> None:
        if "learning_rate" not in self._defaults:
            raise TypeError(f"{type(self).__name__} has no learning rate.")

    def _set_learning_rate(self, rate: LearningRate) -> None:
        require_outside_trace("Setting the learning rate")
        self._require_learning_rate()
        for group in (self._defaults, *self.param_groups):
            group["learning_rate"] = rate

    def _check(self, group: Group) -> None:
        """Refuse a group's invalid options by name."""
        for name in _TORCH_NAMES.keys() & group.keys() - self._defaults.keys():
            raise ValueError(
                f"A parameter group has no option {name!r}; write {_TORCH_NAMES[name]}."
            )
        rate = group.get("learning_rate")
        if isinstance(rate, list | tuple | Iterator):
            raise TypeError(
                f"learning_rate must be a number or a scheduler, not a {type(rate).__name__}. "
                f"{_ARGUMENT_ORDER_HINT}"
            )
        if "learning_rate" in self._defaults:
            learning_rate_of(group)
        if not isinstance(group.get("grad_clip"), ClipGradBase | None):
            raise TypeError(
                f"grad_clip must be one of fw.nn.ClipGradBy*, "
                f"not {type(group['grad_clip']).__name__}."
            )


def learning_rate_of(group: Group) -> float:
    """Return a group's current learning rate, with its scale applied."""
    rate = _unscaled_learning_rate(group)
    return rate * non_negative(LR_SCALE, group[LR_SCALE]) if LR_SCALE in group else rate


def _unscaled_learning_rate(group: Group) -> float:
    rate = group["learning_rate"]
    return non_negative("learning_rate", rate() if isinstance(rate, LRScheduler) else rate)


def _warn_of_ambiguous_rate(group: Mapping[str, Any]) -> None:
    """Warn of a group's own learning rate, which Paddle would read as a factor.

    Paddle takes groups in the constructor alone, so `add_param_group` does not warn.
    """
    rate = group.get("learning_rate")
    if rate is None or isinstance(rate, LRScheduler) or LR_SCALE in group:
        return
    warnings.warn(
        f"A parameter group's learning_rate is the rate itself, so this group trains at {rate} "
        f"(at {user_line()}). In Paddle it would multiply the optimizer's rate: for that, write "
        f"'{LR_SCALE}': {rate} in its place. If the rate itself is meant, add '{LR_SCALE}': 1 to "
        "silence this.",
        stacklevel=2,
    )


def _as_ordered_list(what: str, items: Any) -> list[Any]:
    unordered = isinstance(items, Tensor | Mapping | set | frozenset | str)
    if unordered or not isinstance(items, Iterable):
        raise TypeError(
            f"`{what}` must be an ordered collection, such as a list, not a {type(items).__name__}."
        )
    return list(items)
