"""The ops that update some rows of a table. They register without loading the compiler."""

from framework.row_sparse.adagrad import adagrad_step as adagrad_step
from framework.row_sparse.adagrad import dense_adagrad as dense_adagrad
from framework.row_sparse.adagrad import row_wise_sparse_adagrad as row_wise_sparse_adagrad
from framework.row_sparse.adagrad import sparse_adagrad as sparse_adagrad
from framework.row_sparse.operands import arithmetic_dtype as arithmetic_dtype
from framework.row_sparse.ops import put_rows as put_rows
from framework.row_sparse.ops import row_totals as row_totals
