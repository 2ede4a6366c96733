"""Symbolic dimensions: sizes that are known only when a Program runs.

A `Dim` is a polynomial with integer coefficients over atoms, kept in a normal form so that
`2 * n` equals `n + n`. An atom is a variable, or a function of two sizes that does not expand.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

from prim.errors import NotConcreteError, ShapeError


class Atom(NamedTuple):
    """A variable, when `arguments` is empty, or else the function `name` of two sizes."""

    name: str
    arguments: tuple[Size, ...] = ()

    def __str__(self) -> str:
        if not self.arguments:
            return self.name
        return f"{self.name}({', '.join(map(str, self.arguments))})"


Monomial: TypeAlias = tuple[Atom, ...]
_variable_numbers = itertools.count()


class Dim:
    """A size that depends on the shapes fed at run time. Arithmetic on it stays symbolic."""

    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(terms)

    @staticmethod
    def fresh() -> Dim:
        """Make a new variable, unrelated to every other."""
        return _from_atom(Atom(f"n{next(_variable_numbers)}"))

    @property
    def variable(self) -> str | None:
        """The variable's name, if this size is one bare variable."""
        match list(self.terms.items()):
            case [((Atom(name, ()),), 1)]:
                return name
        return None

    def evaluate(self, sizes: Mapping[str, Size]) -> Size:
        """Replace the given variables. The result is an int once none is left."""
        total: Size = 0
        for monomial, coefficient in self.terms.items():
            term: Size = coefficient
            for atom in monomial:
                if atom.arguments:
                    term = term * _FUNCTIONS[atom.name](*substitute(atom.arguments, sizes))
                else:
                    term = term * sizes.get(atom.name, _from_atom(atom))
            total = total + term
        return total

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Dim):
            return NotImplemented
        terms = Counter(self.terms)
        terms.update(_terms(other))
        return _normalise(terms)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Dim):
            return NotImplemented
        terms: Counter[Monomial] = Counter()
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            terms[tuple(sorted(left + right, key=str))] += a * b
        return _normalise(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - (self // other) * other

    def __eq__(self, other: object) -> bool:
        """Tell whether the two are equal for *every* feed."""
        return isinstance(other, Dim) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def _unknown(self, *_: object) -> NoReturn:
        raise NotConcreteError("A dimension declared as None has no value until the Program runs")

    __bool__ = __index__ = __int__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown

    def __repr__(self) -> str:
        products = []
        for monomial, coefficient in self.terms.items():
            factors = monomial if coefficient == 1 and monomial else (coefficient, *monomial)
            products.append("*".join(map(str, factors)))
        return " + ".join(sorted(products, reverse=True)).replace("+ -", "- ")


Size: TypeAlias = int | Dim


def as_size(size: Any) -> Size:
    """Convert to a plain int or a plain `Dim`."""
    return Dim(size.terms) if isinstance(size, Dim) else operator.index(size)


def may_equal(a: Size, b: Size) -> bool:
    """Return False only if the sizes differ for every feed. The rest is checked at run time."""
    difference = a - b
    return isinstance(difference, Dim) or difference == 0


def broadcast_size(a: Size, b: Size) -> Size:
    """Return the size of an axis where sizes `a` and `b` meet."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise ShapeError(f"sizes {a} and {b} do not broadcast")
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    for wide, narrow in ((a, b), (b, a)):
        match list(wide.terms.items()):
            case [((Atom("broadcast", parts),), 1)] if narrow in parts:
                return wide
    return _from_atom(Atom("broadcast", tuple(sorted((a, b), key=str))))


def min_size(a: Size, b: Size) -> Size:
    """Return the smaller of two sizes."""
    difference = a - b
    if isinstance(difference, int):
        return a if difference < 0 else b
    return _from_atom(Atom("min", (a, b)))


def max_size(a: Size, b: Size) -> Size:
    """Return the larger of two sizes."""
    return a + b - min_size(a, b)


def substitute(attribute: Any, sizes: Mapping[str, Size]) -> Any:
    """Replace the variables in an attribute: a `Dim`, a tuple, or whatever has `with_sizes`."""
    if isinstance(attribute, Dim):
        return attribute.evaluate(sizes)
    if type(attribute) is tuple:
        return tuple(substitute(item, sizes) for item in attribute)
    return attribute.with_sizes(sizes) if hasattr(attribute, "with_sizes") else attribute


def _floor_divide(a: Size, b: Size) -> Size:
    if a == b:
        return 1
    if len(_terms(b)) == 1:
        ((monomial, divisor),) = _terms(b).items()
        factors = Counter(monomial)
        terms = [(Counter(atoms), coefficient) for atoms, coefficient in _terms(a).items()]
        if all(c % divisor == 0 and factors <= atoms for atoms, c in terms):
            quotient = {tuple((atoms - factors).elements()): c // divisor for atoms, c in terms}
            return _normalise(quotient)
    return _from_atom(Atom("floordiv", (a, b)))


def _terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Dim) else {(): size}


def _normalise(terms: Mapping[Monomial, int]) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Dim(kept) if any(kept) else kept.get((), 0)


def _from_atom(atom: Atom) -> Dim:
    return Dim({(atom,): 1})


_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "broadcast": broadcast_size,
    "floordiv": operator.floordiv,
    "min": min_size,
}
