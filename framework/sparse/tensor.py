"""`SparseTensor`: coordinates, a value for each, and a shape."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

import prim
from framework import ops, sparse
from framework.core.levels import innermost
from framework.core.places import Place
from framework.core.reported_shape import ReportedShape, reported, reported_shape
from framework.core.tensor import Tensor, wrap
from framework.core.tree_node import TreeNode
from framework.ops.arguments import wrap_distinct
from framework.ops.index_arrays import known_elements
from framework.sparse.coordinates import Coordinates, distinct, extended, ravel, sort_order
from framework.sparse.pattern import Layout, Pattern, make_pattern
from prim.dtypes import DType, int64
from prim.errors import ShapeError, user_line
from prim.layout import astype, expand_dims, full, reshaped
from prim.shapes import Shape, element_count, same_shape
from prim.value import Value


class SparseTensor(Tensor, TreeNode):
    """A tensor that stores some elements, and is zero elsewhere. Duplicates add up.

    Make one with `sparse_coo_tensor`, `sparse_csr_tensor`, or a dense tensor's `to_sparse_coo` or
    `to_sparse_csr`. Its pattern never changes. Its values are a dense tensor, which holds the
    gradient. In a tree they are its one leaf, so transforms and `to_static` take it as it is.
    """

    _pattern: Pattern
    _values: Tensor

    name = None
    _origin = None
    _follows_others = True  # Its place is that of its values.

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("Make a sparse tensor with sparse_coo_tensor or sparse_csr_tensor.")

    def _refuse_dense_use(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"A sparse tensor was given where a dense one is needed (at {user_line()}). "
            "Use the functions of fw.sparse, or pass its to_dense() or its values()."
        )

    # Every dense function reads this, so none can mistake the values for the elements.
    _held = property(_refuse_dense_use, _refuse_dense_use)

    @property
    def shape(self) -> ReportedShape:
        """The sizes of the dense tensor that this one stands for."""
        return reported_shape(self._pattern.shape)

    @property
    def ndim(self) -> int:
        return len(self._pattern.shape)

    @property
    def size(self) -> Any:
        """The number of elements, stored or not."""
        return reported(element_count(self._pattern.shape))

    @property
    def dtype(self) -> DType:
        return self._values.dtype

    @property
    def place(self) -> Place:
        return self._values.place

    @property
    def is_leaf(self) -> bool:
        return self._values.is_leaf

    @property
    def stop_gradient(self) -> bool:
        """Whether ops applied from now on treat the values as constants."""
        return self._values.stop_gradient

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        self._values.stop_gradient = stop

    @property
    def grad(self) -> SparseTensor | None:
        """The gradient of the values, in this tensor's pattern."""
        gradient = self._values.grad
        return None if gradient is None else with_values(self, gradient)

    def _take_apart(self) -> tuple[Pattern, dict[str, Any]]:
        return self._pattern, {"values": self._values}

    @classmethod
    def _put_together(cls, static: Pattern, children: dict[str, Any]) -> SparseTensor:
        values = children["values"]
        if isinstance(values, Tensor) and not same_shape(values.value.shape, static.value_shape):
            raise ShapeError(
                f"A sparse tensor with values of shape {list(static.value_shape)} cannot take ones "
                f"of shape {values.shape}. To map over its values or to stack them, use values()."
            )
        return new_sparse(static, values)

    def __len__(self) -> int:
        return int(self._pattern.shape[0])

    def is_sparse(self) -> bool:
        """Tell whether this is a sparse tensor."""
        return True

    def is_sparse_coo(self) -> bool:
        """Tell whether this is a sparse tensor in the COO layout."""
        return self._pattern.layout == "coo"

    def is_sparse_csr(self) -> bool:
        """Tell whether this is a sparse tensor in the CSR layout."""
        return self._pattern.layout == "csr"

    def is_coalesced(self) -> bool:
        """Tell whether the indices are known to be sorted and distinct."""
        return self._pattern.is_coalesced

    def sparse_dim(self) -> int:
        """Count the axes that the indices address. A CSR tensor's batch axis does not count."""
        return 2 if self._pattern.layout == "csr" else len(self._pattern.coordinates)

    def nnz(self) -> int:
        """Count the stored values, zeros and duplicates included."""
        return self._values.shape[0]

    def dense_dim(self) -> int:
        """Count the axes of each stored value."""
        return self._values.ndim - 1

    def values(self) -> Tensor:
        """Return the stored values. This is the tensor's own, so a change to it shows here."""
        return self._values

    def indices(self) -> Tensor:
        """Return a COO tensor's coordinates, with a row for each sparse axis."""
        self._require("coo", "indices")
        rows = [expand_dims(index, 0) for index in coordinates_of(self)]
        return wrap(astype(prim.concat(*rows, axis=0), self._pattern.index_dtype))

    def cols(self) -> Tensor:
        """Return the column of each value of a CSR tensor."""
        self._require("csr", "cols")
        return wrap(astype(coordinates_of(self)[-1], self._pattern.index_dtype))

    def crows(self) -> Tensor:
        """Return where each row of a CSR tensor starts, and then where the last one ends.

        Each matrix of a batch has offsets of its own, which start from 0.
        """
        self._require("csr", "crows")
        *batch, rows, _ = coordinates_of(self)
        shape = (*self._pattern.shape[:-2], self._pattern.shape[-2] + 1)
        lengths = prim.scatter_add(full(rows.shape, 1, int64), *batch, rows + 1, shape=shape)
        offsets = reshaped(prim.cumsum(lengths, axis=len(batch)), [element_count(shape)])
        return wrap(astype(offsets, self._pattern.index_dtype))

    def _require(self, layout: Layout, method: str) -> None:
        if self._pattern.layout != layout:
            raise TypeError(
                f"Only a {layout.upper()} tensor has {method}(). Call to_sparse_{layout}() first."
            )

    def to_dense(self) -> Tensor:
        """Return the dense tensor that this one stands for."""
        return wrap(
            prim.scatter_add(self._values.value, *coordinates_of(self), shape=self._pattern.shape)
        )

    def to_sparse_coo(self, sparse_dim: int | None = None) -> SparseTensor:
        """Return this tensor in the COO layout. `sparse_dim` may keep or raise the sparse axes."""
        wanted = len(self._pattern.coordinates) if sparse_dim is None else sparse_dim
        if not self.sparse_dim() <= wanted <= self.ndim:
            raise ValueError(
                f"to_sparse_coo: sparse_dim must be from {self.sparse_dim()} to {self.ndim} for "
                f"this tensor, not {sparse_dim}."
            )
        x = with_sparse_dim(self, wanted)
        if x._pattern.layout == "coo":
            return x
        return rearranged(
            x, coordinates_of(x), x._values.value, x._pattern.shape, "coo", x._pattern.is_coalesced
        )

    def to_sparse_csr(self) -> SparseTensor:
        """Return this matrix, or batch of matrices, in the CSR layout."""
        if self._pattern.layout == "csr":
            return self
        x = coalesced(with_sparse_dim(self, self.ndim))
        return rearranged(x, coordinates_of(x), x._values.value, x._pattern.shape, "csr", True)

    def coalesce(self, name: str | None = None) -> SparseTensor:
        """Sort the indices, and add up the values of duplicates."""
        return coalesced(self)

    def backward(self, grad_tensor: Tensor | None = None, retain_graph: bool = False) -> None:
        """Go backward from the stored elements. The seed has this tensor's shape, or is ones."""
        if grad_tensor is None:
            self._values.backward(None, retain_graph)
        else:
            self._values.backward(
                wrap(sparse.elementwise.elements_at(grad_tensor, self)), retain_graph
            )

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clear the gradient of the values."""
        self._values.clear_grad(set_to_zero)

    clear_gradient = clear_grad

    def retain_grads(self) -> None:
        """Keep the gradient in `grad`, even if this tensor is not a leaf."""
        self._values.retain_grads()

    def detach(self) -> SparseTensor:
        """Return the same elements without their history."""
        return with_values(self, self._values.detach())

    def clone(self, name: str | None = None) -> SparseTensor:
        """Return a copy, through which gradients flow."""
        return with_values(self, ops.clone(self._values))

    def astype(self, dtype: Any) -> SparseTensor:
        """Cast the values."""
        return sparse.cast(self, value_dtype=dtype)

    def to(self, *args: Any, **kwargs: Any) -> SparseTensor:
        """Move this tensor to another place or dtype, as a dense tensor's `to` does."""
        target = self._values[:0].to(*args, **kwargs)
        x = self if target.dtype == self.dtype else self.astype(target.dtype)
        values = x._values.to(target.place)
        coordinates = tuple(index.to(target.place) for index in x._pattern.coordinates)
        return new_sparse(replace(x._pattern, coordinates=coordinates), values)

    @property
    def T(self) -> SparseTensor:
        """This tensor with its axes in reverse order."""
        return sparse.transpose(self, range(self.ndim)[::-1])

    def __matmul__(self, other: Any) -> Tensor:  # type: ignore[override]
        return sparse.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return sparse.matmul(other, self)

    def __add__(self, other: Any) -> Tensor:  # type: ignore[override]
        return sparse.add(self, other)

    def __sub__(self, other: Any) -> Tensor:  # type: ignore[override]
        return sparse.subtract(self, other)

    def __mul__(self, other: Any) -> Tensor:  # type: ignore[override]
        return sparse.multiply(self, other)

    def __truediv__(self, other: Any) -> Tensor:  # type: ignore[override]
        return sparse.divide(self, other)

    def __neg__(self) -> Tensor:  # type: ignore[override]
        return sparse.neg(self)

    __rmul__ = __mul__
    # The pattern never changes, so `x += y` makes a new tensor.
    __iadd__ = __add__
    __isub__ = __sub__
    __imul__ = __mul__
    __itruediv__ = __truediv__

    def __repr__(self) -> str:
        if self._pattern.layout == "coo":
            parts = {"indices": self.indices()}
        else:
            parts = {"crows": self.crows(), "cols": self.cols()}
        lines = [
            f"Tensor(shape={self.shape}, dtype={self.dtype}, place={self.place}, "
            f"stop_gradient={self.stop_gradient}",
            *(_shown(name, x) for name, x in (parts | {"values": self._values}).items()),
        ]
        return f",\n{_INDENT}".join(lines) + ")"

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (SparseTensor,), vars(self)


_INDENT = " " * len("Tensor(")


def _shown(name: str, x: Tensor) -> str:
    elements = known_elements(innermost(x.value))
    if elements is None:
        return f"{name}={x}"
    return f"{name}={np.array2string(elements, separator=', ', prefix=f'{_INDENT}{name}=')}"


def new_sparse(pattern: Pattern, values: Tensor) -> SparseTensor:
    """Put values of the right shape in a pattern."""
    x = object.__new__(SparseTensor)
    x._pattern = pattern
    x._values = values
    return x


def as_sparse(what: str, x: Any) -> SparseTensor:
    """Return `x`, which must be a sparse tensor. `what` names it in the error."""
    if not isinstance(x, SparseTensor):
        found = "a dense one" if isinstance(x, Tensor) else f"of type {type(x).__name__}"
        raise TypeError(
            f"{what} must be a sparse tensor, but is {found}. "
            "A dense tensor has to_sparse_coo() and to_sparse_csr()."
        )
    return x


def coordinates_of(x: SparseTensor) -> list[Value]:
    """List the index of each stored value along each sparse axis."""
    return [index.value for index in x._pattern.coordinates]


def shape_of(x: SparseTensor) -> Shape:
    """Return the shape, in which a size that is not known until run time is symbolic."""
    return x._pattern.shape


def with_values(x: SparseTensor, values: Tensor) -> SparseTensor:
    """Put other values in the pattern of `x`."""
    return new_sparse(x._pattern, values)


def rearranged(
    x: SparseTensor,
    coordinates: Coordinates,
    values: Value,
    shape: Shape,
    layout: Layout | None = None,
    is_coalesced: bool = False,
) -> SparseTensor:
    """Make a tensor with the index dtype of `x` and, by default, its layout."""
    layout = layout or x._pattern.layout
    if layout == "csr" and not is_coalesced:
        order = sort_order(ravel(coordinates, shape))
        coordinates = [prim.gather(index, order) for index in coordinates]
        values = prim.gather(values, order)
    pattern = make_pattern(coordinates, values, shape, layout, x._pattern.index_dtype, is_coalesced)
    return new_sparse(pattern, wrap_distinct(values, x._values.value))


def summed(x: SparseTensor, coordinates: Coordinates, values: Value, shape: Shape) -> SparseTensor:
    """Do as `rearranged`, and add up the values of duplicates."""
    kept, ranks = distinct(coordinates, shape)
    totals = prim.scatter_add(values, ranks, shape=(*kept[0].shape, *values.shape[1:]))
    return rearranged(x, kept, totals, shape, is_coalesced=True)


def coalesced(x: SparseTensor) -> SparseTensor:
    """Return `x` with sorted, distinct indices."""
    return (
        x
        if x._pattern.is_coalesced
        else summed(x, coordinates_of(x), x._values.value, x._pattern.shape)
    )


def with_sparse_dim(x: SparseTensor, count: int) -> SparseTensor:
    """Give indices to the dense axes of `x`, until it has at least `count` sparse ones."""
    added = x._pattern.shape[len(x._pattern.coordinates) : count]
    if not added:
        return x
    coordinates = extended(coordinates_of(x), added)
    values = reshaped(x._values.value, (*coordinates[0].shape, *x._pattern.shape[count:]))
    return rearranged(
        x, coordinates, values, x._pattern.shape, is_coalesced=x._pattern.is_coalesced
    )
