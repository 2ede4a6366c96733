"""The methods by which a dense tensor answers questions about sparsity, or becomes sparse.

Those that need `framework.sparse` import it themselves, so that `import framework` does not.
"""

from typing import Any

from framework.core.tensor import Tensor
from framework.ops.arguments import TensorLike


class SparsityMethods:
    """Methods of `Tensor`. `SparseTensor` has its own where the answer differs."""

    __slots__ = ()

    def to_sparse_coo(x: TensorLike, sparse_dim: int | None = None) -> Any:
        """Keep, in the COO layout, the nonzero slices along the first `sparse_dim` axes."""
        from framework.sparse import creation

        return creation.to_sparse_coo(x, sparse_dim)

    def to_sparse_csr(x: TensorLike) -> Any:
        """Keep, in the CSR layout, the nonzero elements of a matrix or a batch of matrices."""
        return SparsityMethods.to_sparse_coo(x).to_sparse_csr()

    def is_same_shape(x: Any, y: Tensor) -> bool:
        """Tell whether two tensors, sparse or dense, have the same shape."""
        from framework import sparse

        return sparse.is_same_shape(x, y)

    def is_sparse(self) -> bool:
        """Tell whether this is a sparse tensor."""
        return False

    def is_dense(self) -> bool:
        """Tell whether this tensor stores every element."""
        return not self.is_sparse()

    def is_sparse_coo(self) -> bool:
        """Tell whether this is a sparse tensor in the COO layout."""
        return False

    def is_sparse_csr(self) -> bool:
        """Tell whether this is a sparse tensor in the CSR layout."""
        return False

    def is_coalesced(self) -> bool:
        """Tell whether this is a sparse tensor whose indices are sorted and distinct."""
        return False

    def sparse_dim(self) -> int:
        """Count the axes that are stored by their indices."""
        return 0

    def dense_dim(self: Any) -> int:
        """Count the axes that are stored whole."""
        return self.ndim
