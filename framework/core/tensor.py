"""`Tensor`: a mutable handle to an immutable value."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import prim
from framework.core.atomic import Write
from framework.core.constants import interned
from framework.core.conversion import snapshot, to_array
from framework.core.cuda_driver import DEVICES, device_count
from framework.core.device_array import dense_copy
from framework.core.dlpack import ON_HOST, dlpack_device, export_array
from framework.core.gradient_slot import GradientSlot
from framework.core.graph import Graph
from framework.core.lazy import concrete
from framework.core.levels import Wrapper, differentiating, innermost, layers, refuse_batch
from framework.core.placement import (
    CALL_PLACE,
    Array,
    as_array,
    beside,
    common_place,
    creation_place,
    moved,
    on_host,
    on_place,
    place_of,
)
from framework.core.places import CPU, CUDAPlace, Place
from framework.core.printing import format_elements
from framework.core.reported_shape import ReportedShape, reported, reported_shape
from framework.core.stand_in import stands_in_for_paddle
from framework.core.symbol import Symbol
from framework.core.taped import CURRENT_TAPE, PAUSED_UP_TO, Taped, new_leaf, tape_of
from framework.core.unset import is_unset
from prim.dtypes import DType, is_inexact
from prim.errors import DTypeError, NotConcreteError, user_line
from prim.observers import OBSERVERS, show_results
from prim.op import Op
from prim.operand import RECORDER, Attrs, Handle, Operand
from prim.shapes import element_count, type_of
from prim.value import Value

if TYPE_CHECKING:
    from framework.core.views import Link
    from framework.methods import TensorMethods
else:
    # `framework.methods` binds them, from above every package that they call.
    TensorMethods = object

_new_object = object.__new__  # Looked up once, for the hottest path.


class _AutomaticName:
    """The `name` of a tensor that was given none. A static Program makes one up when asked."""

    def __get__(self, tensor: Tensor | None, _: type | None = None) -> str | None:
        held = getattr(tensor, "_held", None)
        data = None if held is None else innermost(held)
        return data.graph.name_for(data) if type(data) is Symbol else None


class Tensor(Handle, TensorMethods):
    """An n-dimensional array that ops can differentiate. Make one with `to_tensor`.

    In-place methods and optimizers give a tensor a new value; whatever saved the old one keeps it.
    """

    __slots__ = ("__dict__", "__weakref__", "_held", "_origin")
    __array_priority__ = 100
    __hash__ = object.__hash__

    name = cast("str | None", _AutomaticName())
    _slot: GradientSlot | None = None
    # Whether it is the library's own state, which goes wherever the tensors around it are.
    _follows_others = False
    # For a view (see `core.views`): its link, the value taken, and any source that it keeps alive.
    _origin: tuple[Link, Value | None, Tensor | None] | None

    def __init__(self, data: Any) -> None:
        self._held: Value = moved(constant(to_array(data)), creation_place())

    @property
    def value(self) -> Value:
        """The value held, or what stands for it in the Program that is being recorded."""
        recorder = RECORDER.get()
        return self._held if recorder is None else recorder.read(self, self._held)

    def rebind(self, value: Value) -> None:
        """Hold `value`, with whatever history it has."""
        program: Any = RECORDER.get()
        if program is None or not program.write(self, value):
            self._held = value
        else:
            refuse_batch(value, self._held)

    def overwrite(self, value: Value) -> None:
        """Hold `value` without its history, as an optimizer does. A leaf stays the same leaf."""
        if isinstance(value, Wrapper):
            refuse_batch(value, self.value)
        if isinstance(value, Wrapper | Symbol):
            value = prim.stop_gradient(value)
        self.rebind(self.successor(beside(value, self._held)))

    def successor(self, constant: Value) -> Value:
        """Return what this tensor would hold if it were overwritten by `constant`."""
        old = self.value
        if type(old) is not Taped:
            return constant
        # A leaf knows its place, so in another it is a new one.
        stays = not DEVICES or place_of(constant) is place_of(old.inner)
        if old.source[0].op is None and type(constant) is not Symbol and stays:
            return Taped(constant, old.source, old.level)
        return as_leaf(self, constant, old.level)

    def apply(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> Any:
        if DEVICES:
            place_of_tensors(op.name, operands)
        values = [x.value if isinstance(x, Tensor) else _operand(x) for x in operands]
        result = op(*values, **{name: snapshot(attr) for name, attr in attrs.items()})
        return tuple(map(wrap, result)) if op.multiple else wrap(result)

    @property
    def stop_gradient(self) -> bool:
        """Whether ops applied from now on treat this tensor as a constant."""
        value = self._peek()
        return type(value) is not Taped and tape_of(value) is None

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        recorder = RECORDER.get()
        if isinstance(recorder, Graph) and recorder.set_flag(self, stop):
            return
        value = self.value
        if stop:
            data = innermost(self._held)
            # A graph holds the cut even where no tape needs it: forward mode may come later.
            recorded = type(data) is Symbol and data.graph is RECORDER.get()
            if recorded or tape_of(value) is not None or differentiating(value):
                self._change_role(prim.stop_gradient(value))
        elif type(value) is not Taped or value.level < CURRENT_TAPE.get():
            if not is_inexact(value.dtype):
                if stands_in_for_paddle():  # Its clients clear the flag of every input.
                    return
                raise DTypeError(
                    "Only floating and complex tensors have gradients, "
                    f"and this one is {value.dtype}."
                )
            leaf = as_leaf(self, prim.identity(value), CURRENT_TAPE.get())
            self._change_role(leaf)
            if (enrolled := getattr(leaf.level, "enrolled", None)) is not None:
                enrolled.append((self, value, leaf))

    def _change_role(self, value: Value) -> None:
        """Hold the same elements with other history. Only a detached view stays a view."""
        before = self._held
        self.rebind(value)
        origin = getattr(self, "_origin", None)
        if origin is not None and origin[1] is before and origin[0].kind.detaches:
            self._origin = origin[0], self._held, None

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made this tensor."""
        taped = tape_of(self._peek())
        return taped is None or (taped.source[0].op is None and not _stands_for_result(taped))

    def gradient_slot(self) -> GradientSlot:
        """Return the slot where this tensor's gradient and hooks are kept."""
        value = self.value
        taped = value if type(value) is Taped else tape_of(value)
        if taped is not None and _stands_for_result(taped):
            raise NotConcreteError(
                "A tensor that was computed before the recording began has its `.grad` and its "
                "hooks outside it"
            )
        if taped is None or taped.source[0].op is None:
            return self._slot or leaf_slot(self)
        node, index = taped.source
        node.slots = node.slots or {}
        return node.slots.setdefault(index, GradientSlot(keeps=False))

    def _peek(self) -> Value:
        """Return the value for its type and flags, which static code may read after recording."""
        held = self._held
        return held if RECORDER.get() is None or type(innermost(held)) is Symbol else self.value

    @property
    def shape(self) -> ReportedShape:
        """The sizes, as a list. One that is not known until run time reads as -1."""
        return reported_shape(self._peek().shape)

    @property
    def dtype(self) -> DType:
        """The elements' type, as a NumPy dtype."""
        return self._peek().dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._peek().shape)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return reported(element_count(self._peek().shape))

    @property
    def place(self) -> Place:
        """Where the elements are: a `CPUPlace` or a `CUDAPlace`."""
        return place_of(self._peek())

    def array(self) -> np.ndarray:
        """Return a read-only view of the elements or, from a GPU, of a copy."""
        refuse_detaching(self._held, "reading a tensor's elements")
        return read_elements(self)

    def numpy(self) -> np.ndarray:
        """Return a copy of the elements."""
        return self.array().copy()

    def item(self, *index: int) -> Any:
        """Return the only element, or the one at `index`, as a Python number."""
        return _number(self.array(), *index)

    def tolist(self) -> Any:
        """Return the elements as nested lists."""
        return self.array().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array(), dtype, copy=copy is not False)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        if self.place == CPU or options.get("dl_device") == ON_HOST:
            if copy is False and self.place != CPU:
                raise BufferError(f"A tensor on {self.place} cannot reach the CPU without a copy.")
            # A consumer may write to what it is given, so it shares our memory only if it insists.
            return (self.array() if copy is False else self.numpy()).__dlpack__(**options)
        refuse_detaching(self._held, "exporting a tensor")
        array = held_array(self)
        return export_array(dense_copy(array) if copy else array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device(self.place)

    def __bool__(self) -> bool:
        return bool(_number(read_elements(self)))

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> int:
        return int(_number(read_elements(self)))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"Only an integer tensor is an index, and this one is {self.dtype}.")
        return int(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("A 0-d tensor has no length.")
        return int(self._peek().shape[0])

    def __format__(self, spec: str) -> str:
        return format(_number(read_elements(self)), spec) if spec else repr(self)

    def __repr__(self) -> str:
        value = self._peek()
        if type(innermost(value)) is Symbol:
            return f"Tensor(symbolic {type_of(value)}, stop_gradient={self.stop_gradient})"
        indent = " " * len("Tensor(")
        elements = format_elements(on_host(innermost(value)), indent)
        return (
            f"Tensor(shape={self.shape}, dtype={self.dtype}, place={self.place}, "
            f"stop_gradient={self.stop_gradient},\n{indent}{elements})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {key: value for key, value in vars(self).items() if key != "_slot"}
        place = self.place
        device_id = [place.device_id] if isinstance(place, CUDAPlace) else []
        return _restore, (type(self), self.numpy(), self.stop_gradient, *device_id), attributes


class LazyTensor(Tensor):
    """A tensor whose value is computed when it is first needed. Subclasses define `_compute`."""

    _computed: Value | None = None

    def _compute(self) -> Value:
        raise NotImplementedError

    @property
    def _held(self) -> Value:
        if self._computed is None:
            self._computed = self._compute()
        return self._computed

    @_held.setter
    def _held(self, value: Value) -> None:
        self._computed = value


def wrap(value: Value) -> Tensor:
    """Make a tensor that holds `value` itself."""
    if OBSERVERS:
        show_results(value)
    tensor = _new_object(Tensor)
    tensor._held = value
    tensor._origin = None
    return tensor


# The storage interface. Engines reach past the recorder with these; they are functions so that
# they stay out of the public API.

# What a tensor holds now, whatever stands for it in a Program that is being recorded.
stored: Callable[[Tensor], Value] = attrgetter("_held")


def store(tensor: Tensor, value: Value) -> None:
    """Give `tensor` a value at once, even while a Program is recorded.

    A subclass's `__init__` calls this to take its first value.
    """
    tensor._held = value


def staged_store(tensor: Tensor, value: Value) -> Write:
    """Describe `store(tensor, value)` as a write for `set_atomically`."""
    return tensor, "_held", value


def staged_overwrite(tensor: Tensor, constant: Value) -> Write:
    """Describe `tensor.overwrite(constant)`, outside any recording, as such a write."""
    return tensor, "_held", tensor.successor(constant)


def store_atomically(tensors: Sequence[Tensor], values: Sequence[Value]) -> None:
    """Apply `store` to each pair, as `set_atomically` would."""
    deque(map(setattr, tensors, repeat("_held"), values), maxlen=0)


def read_elements(tensor: Tensor) -> np.ndarray:
    """Return a read-only view of the elements, even if that drops a transform's derivative.

    This serves uses from which none could be expected: tests, whole numbers and text.
    """
    view = on_host(held_array(tensor)).view()
    view.flags.writeable = False
    return view


def held_array(tensor: Tensor) -> Array:
    """Return the array that a tensor holds, in its own place. Nobody may write to it."""
    recorder = RECORDER.get()
    data = recorder.elements(tensor) if isinstance(recorder, Graph) else tensor.value
    for layer in layers(data):
        layer.check_readable()
        data = layer.inner
    if type(data) is Symbol:
        if recorder is None:
            raise data.foreign()
        raise NotConcreteError("A symbolic tensor has no elements until the Program runs")
    data = concrete(data)
    if is_unset(data):
        raise RuntimeError(
            f"The parameter {tensor.name!r} has no value yet. Run the startup Program first."
        )
    return as_array(data)


def mark_as_follower(tensor: Tensor) -> Tensor:
    """Let a tensor of the library's own state move to wherever it is used, and return it."""
    tensor._follows_others = True
    return tensor


follows_others: Callable[[Tensor], bool] = attrgetter("_follows_others")


def place_of_tensors(caller: str, items: Iterable[Any]) -> Place | None:
    """Return the one place of the tensors among some items, or in lists among them.

    It is None if there are none, and while a graph is recorded. Two places are an error.
    """
    if RECORDER.get() is not None:
        return None
    return CALL_PLACE.get() or common_place(caller, _values_among(items))


def _values_among(items: Iterable[Any]) -> Iterator[Value]:
    for item in items:
        if isinstance(item, Tensor):
            yield from () if item._follows_others else (item._held,)
        elif type(item) in (list, tuple):
            yield from _values_among(item)
        elif isinstance(item, Operand) and place_of(item) != CPU:
            # The library's own callers pass bare values. One on the host may be just a constant.
            yield item


def _stands_for_result(taped: Taped) -> bool:
    """Tell whether a leaf of the Program being recorded is a tensor computed outside it."""
    return taped.source[0] in getattr(RECORDER.get(), "outside_results", ())


def as_leaf(tensor: Tensor, value: Value, level: int) -> Taped:
    """Make `value` a new leaf on the tape of `level`, whose gradient goes to `tensor.grad`."""
    leaf = new_leaf(value, level)
    leaf.source[0].slots = {0: leaf_slot(tensor)}
    return leaf


def leaf_slot(tensor: Tensor) -> GradientSlot:
    """Return the slot that holds the gradient whenever `tensor` is a leaf, made on first use."""
    if tensor._slot is None:
        tensor._slot = GradientSlot(keeps=True)
    return tensor._slot


# Like `leaf_slot`, but None if the tensor has not needed one yet.
existing_leaf_slot: Callable[[Tensor], GradientSlot | None] = attrgetter("_slot")


def set_leaf_slot(tensor: Tensor, slot: GradientSlot) -> None:
    """Make `tensor` share the gradient and the hooks in `slot`."""
    tensor._slot = slot


def constant(array: np.ndarray) -> Value:
    """Return the array, or its symbol while a Program is recorded."""
    return array if RECORDER.get() is None else prim.constant(value=interned(array))


def _operand(x: Any) -> Any:
    """Copy an op's operand that is a caller's array."""
    own = snapshot(x)
    return own if type(own) is not np.ndarray or RECORDER.get() is None else interned(own)


def refuse_detaching(value: Value, action: str) -> None:
    """Raise if `action`, which makes a constant of `value`, would lose a transform's derivative."""
    if transform := differentiating(value, PAUSED_UP_TO.get()):
        raise TypeError(
            f"Inside fw.func.{transform}, {action} would lose its derivative (at {user_line()}). "
            "Keep to tensor ops, such as fw.stack for a list, "
            "or call detach() first if a constant is meant. print(x) works too."
        )


def _number(array: np.ndarray, *index: int) -> Any:
    if not index and array.size != 1:
        raise ValueError(
            "Only a tensor with one element is a number, "
            f"and this one has shape {list(array.shape)}."
        )
    return array.item(*index)


def _restore(
    kind: type[Tensor], array: Array, stop_gradient: bool, device_id: int | None = None
) -> Tensor:
    """Unpickle a tensor, on the CPU if its GPU is missing. Stored pickles name this function."""
    if device_id is not None and device_id < device_count():
        array = on_place(array, CUDAPlace(device_id))
    tensor = object.__new__(kind)
    tensor._held = array if stop_gradient else as_leaf(tensor, array, CURRENT_TAPE.get())
    return tensor
