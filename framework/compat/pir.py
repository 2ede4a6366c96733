"""The names by which Paddle's static code looks into a Program, over our symbols and nodes."""

from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from typing import Any

from framework.core.levels import innermost
from framework.core.parameter import Parameter
from framework.core.symbol import GraphNode, Symbol
from framework.core.tensor import Tensor, stored, wrap
from framework.programs.mode import static_program
from framework.programs.program import Program


def _symbol(item: Any) -> Symbol | None:
    data = innermost(stored(item)) if isinstance(item, Tensor) else None
    return data if isinstance(data, Symbol) else None


class _ValueType(type):
    def __instancecheck__(cls, item: Any) -> bool:
        is_static_parameter = isinstance(item, Parameter) and static_program() is not None
        return is_static_parameter or _symbol(item) is not None


class Value(metaclass=_ValueType):
    """For `isinstance`: a symbolic tensor or, in static mode, a parameter."""


class ValueDict(MutableMapping[Any, Any]):
    """A dict in which all the tensors that stand for one value of a Program are one key."""

    def __init__(self, items: Any = None, *, default_factory: Any = None) -> None:
        self._items: dict[Hashable, tuple[Any, Any]] = {}
        self._default_factory = default_factory
        self.update(items or ())

    def __getitem__(self, key: Any) -> Any:
        if key not in self:
            if self._default_factory is None:
                raise KeyError(key)
            self[key] = self._default_factory()
        return self._items[_key(key)][1]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._items[_key(key)] = key, value

    def __delitem__(self, key: Any) -> None:
        del self._items[_key(key)]

    def __contains__(self, key: Any) -> bool:
        return _key(key) in self._items

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self._items.values())

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Any, default: Any = None) -> Any:
        """Look a key up without calling the default factory."""
        return self._items.get(_key(key), (key, default))[1]

    def copy(self) -> "ValueDict":
        """Make a shallow copy."""
        return ValueDict(self, default_factory=self._default_factory)


def _key(item: Any) -> Hashable:
    symbol = _symbol(item)
    return item if symbol is None else _without_flag_steps(symbol)


def _without_flag_steps(symbol: Symbol) -> Symbol:
    return symbol.graph.flags.before_steps(symbol) if isinstance(symbol.graph, Program) else symbol


class Operation:
    """The op that makes a value."""

    def __init__(self, name: str, attrs: dict[str, Any], node: GraphNode | None = None) -> None:
        self._name = name
        self._attrs = attrs
        self._node = node

    def name(self) -> str:
        """Return "pd_op.data", "builtin.parameter", or "pd_op." and our name for the op."""
        return self._name

    def attrs(self) -> dict[str, Any]:
        """Return the attributes. An input has a `name`, a `shape` and a `dtype`."""
        return dict(self._attrs)

    def operands_source(self) -> list[Tensor]:
        """List the operands."""
        return _tensors(self._node.inputs if self._node else ())

    def num_operands(self) -> int:
        """Count the operands."""
        return len(self.operands_source())


def get_defining_op(tensor: Tensor) -> Operation:
    """Return the op that makes this value of a Program."""
    symbol = _symbol(tensor)
    if symbol is None:
        if not isinstance(tensor, Parameter):
            raise TypeError("get_defining_op: this tensor is no value of a Program.")
        return Operation("builtin.parameter", {"parameter_name": tensor.name})
    symbol = _without_flag_steps(symbol)
    node = symbol.node
    if node.op is not None:
        return Operation(f"pd_op.{node.type}", dict(node.attrs), node)
    attrs = {"name": wrap(symbol).name, "shape": list(tensor.shape), "dtype": tensor.dtype}
    return Operation("pd_op.data", attrs)


class _IsParameter:
    """An attribute that may be set, with no effect: any value can be fetched."""

    def __get__(self, tensor: Tensor | None, _: type | None = None) -> bool:
        return isinstance(tensor, Parameter)


def add_tensor_members() -> None:
    """Give `Tensor` the members that Paddle's static values have."""
    flags = dict.fromkeys(("is_parameter", "persistable"), _IsParameter())
    for name, member in {"get_defining_op": get_defining_op, **flags}.items():
        setattr(Tensor, name, member)


def clone_program(program: Program) -> tuple[Program, tuple[list[Tensor], list[Tensor]]]:
    """Copy a Program. Return the copy, with the original's values and the copy's in one order."""
    if not isinstance(program, Program):
        raise TypeError(f"clone_program: expected a Program, got a {type(program).__name__}.")
    copy = program.clone()
    copy.flags.retape()
    symbols = [*program.feeds.values(), *(out for node in program.nodes for out in node.outputs)]
    parameters = program.all_parameters()
    values = [wrap(copy.flags.current(copy.own(symbol))) for symbol in symbols]
    return copy, ([*_tensors(symbols), *parameters], [*values, *parameters])


def _tensors(symbols: Iterable[Symbol]) -> list[Tensor]:
    return [wrap(symbol) for symbol in symbols]
