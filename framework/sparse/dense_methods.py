"""The methods by which a dense tensor answers questions about sparsity, or becomes sparse."""

from typing import Any

from framework.sparse import creation, shaping


class SparsityMethods:
    """Methods of `Tensor`. `SparseTensor` has its own where the answer differs."""

    __slots__ = ()

    to_sparse_coo = creation.to_sparse_coo
    to_sparse_csr = creation.to_sparse_csr
    is_same_shape = shaping.is_same_shape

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
