"""The methods and operators of `Tensor`, spelt out so that editors and type checkers see them."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator
from typing import Any

from framework import ops
from framework.core.tensor import Tensor
from framework.dygraph import accumulation
from framework.dygraph.jacobian_slot import get_jac, set_jac
from framework.ops import in_place, indexing, linalg, write_back
from framework.ops.in_place_table import VARIANTS, InPlaceVariants
from framework.sparsity_methods import SparsityMethods
from framework.torch_habits import TorchHabits


def _reflected(function: Callable[..., Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: function(other, self)


_apply_op = Tensor.apply


def _apply(
    self: Tensor, op: Any = None, operands: Any = None, attrs: Any = None, *, func: Any = None
) -> Any:
    """Return `func(self)`, for a function of a whole tensor.

    The dispatcher has a method of this name too, and gives it an op, operands and attributes.
    """
    if operands is not None:
        return _apply_op(self, op, operands, attrs)
    return (op if func is None else func)(self)


def _as_one(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gather several positional arguments into one sequence. Leave one, or none, as it is."""
    return (values,) if len(values) > 1 else values


class TensorMethods(TorchHabits, SparsityMethods, InPlaceVariants):
    """The methods of `Tensor`, which `bind` copies to it."""

    __slots__ = ()

    __add__ = ops.add
    __radd__ = _reflected(ops.add)
    __sub__ = ops.subtract
    __rsub__ = _reflected(ops.subtract)
    __mul__ = ops.multiply
    __rmul__ = _reflected(ops.multiply)
    __truediv__ = ops.divide
    __rtruediv__ = _reflected(ops.divide)
    __floordiv__ = ops.floor_divide
    __rfloordiv__ = _reflected(ops.floor_divide)
    __mod__ = ops.remainder
    __rmod__ = _reflected(ops.remainder)
    __pow__ = ops.pow
    __rpow__ = _reflected(ops.pow)
    __matmul__ = ops.matmul
    __rmatmul__ = _reflected(ops.matmul)
    __and__ = ops.bitwise_and
    __rand__ = _reflected(ops.bitwise_and)
    __or__ = ops.bitwise_or
    __ror__ = _reflected(ops.bitwise_or)
    __xor__ = ops.bitwise_xor
    __rxor__ = _reflected(ops.bitwise_xor)
    __lshift__ = ops.bitwise_left_shift
    __rlshift__ = _reflected(ops.bitwise_left_shift)
    __rshift__ = ops.bitwise_right_shift
    __rrshift__ = _reflected(ops.bitwise_right_shift)
    __iadd__ = in_place.augmented(ops.add)
    __isub__ = in_place.augmented(ops.subtract)
    __imul__ = in_place.augmented(ops.multiply)
    __itruediv__ = in_place.augmented(ops.divide)
    __ifloordiv__ = in_place.augmented(ops.floor_divide)
    __imod__ = in_place.augmented(ops.remainder)
    __ipow__ = in_place.augmented(ops.pow)
    __imatmul__ = in_place.augmented(ops.matmul)
    __iand__ = in_place.augmented(ops.bitwise_and)
    __ior__ = in_place.augmented(ops.bitwise_or)
    __ixor__ = in_place.augmented(ops.bitwise_xor)
    __ilshift__ = in_place.augmented(ops.bitwise_left_shift)
    __irshift__ = in_place.augmented(ops.bitwise_right_shift)
    __lt__ = ops.less_than
    __le__ = ops.less_equal
    __gt__ = ops.greater_than
    __ge__ = ops.greater_equal
    __neg__ = ops.neg
    __abs__ = ops.abs
    __invert__ = ops.bitwise_not
    __pos__ = ops.clone
    __getitem__ = indexing.getitem
    __setitem__ = in_place.setitem
    __hash__ = object.__hash__
    __pandas_priority__ = 5000  # `frame * tensor` must reach our reflected operator.

    def __eq__(self, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return ops.equal(self, other)

    def __ne__(self, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return ops.not_equal(self, other)

    def __iter__(self: Any) -> Iterator[Tensor]:
        return (self[k] for k in range(len(self)))

    def __contains__(self, element: Any) -> builtins.bool:
        return ops.equal(self, element).any().item()

    grad = property(accumulation.get_grad, accumulation.set_grad)
    jac = property(get_jac, set_jac, lambda self: set_jac(self, None))
    clear_grad = clear_gradient = accumulation.clear_gradient
    register_hook = accumulation.register_hook
    retain_grads = accumulation.retain_grads
    detach = in_place.detach
    set_value = in_place.set_value

    def backward(self: Any, grad_tensor: Tensor | None = None, retain_graph: bool = False) -> None:
        """Add the gradient of this tensor to `.grad` of every leaf that it depends on.

        `grad_tensor` is the gradient with respect to this tensor, by default ones. Pass
        `retain_graph=True` to go backward through the same graph again later.
        """
        accumulation.backward(self, grad_tensor, retain_graph)

    def element_size(self: Any) -> builtins.int:
        """Return the number of bytes that one element takes."""
        return self.dtype.itemsize

    itemsize = property(element_size)

    def gradient(self: Any) -> Any:
        """Return `grad` as a NumPy array, or None if there is none."""
        return None if self.grad is None else self.grad.numpy()

    def get_device(self: Any) -> builtins.int:
        """Return the index of the GPU that this tensor is on, or -1 for the CPU."""
        return self.place.get_device_id() if self.is_cuda else -1

    def stride(self: Any, dim: builtins.int | None = None) -> Any:
        """Return the strides, in elements, that Paddle would report, or that of one axis."""
        strides = list(write_back.strides_of(self))
        return strides if dim is None else strides[dim]

    get_strides = stride
    strides = property(stride)
    is_contiguous = write_back.is_contiguous

    def cpu(self: Any) -> Tensor:
        """Return this tensor on the CPU, which is itself if it is there already."""
        return self.to("cpu")

    def reshape(self, *shape: Any, **named: Any) -> Tensor:
        """Apply `fw.reshape`, with the sizes as one list or one by one."""
        return ops.reshape(self, *_as_one(shape), **named)

    def transpose(self: Any, *perm: Any, **named: Any) -> Tensor:
        """Permute the axes as `fw.transpose` does or, given two separate axes, swap those two."""
        if len(perm) != 2:
            return ops.transpose(self, *_as_one(perm), **named)
        return ops.swapaxes(self, *perm)

    @property
    def T(self: Any) -> Tensor:
        """Return this tensor with its axes in reverse order."""
        return ops.transpose(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        """Return this tensor with its last two axes swapped."""
        return ops.swapaxes(self, -2, -1)

    def expand(self, *shape: Any, **named: Any) -> Tensor:
        """Apply `fw.expand`, with the sizes as one list or one by one."""
        return ops.expand(self, *_as_one(shape), **named)

    def tile(self, *counts: Any, **named: Any) -> Tensor:
        """Apply `fw.tile`, with the counts as one list or one by one."""
        return ops.tile(self, *_as_one(counts), **named)

    def flip(self, *axes: Any, **named: Any) -> Tensor:
        """Apply `fw.flip`, with the axes as one list or one by one."""
        return ops.flip(self, *_as_one(axes), **named)

    astype = ops.cast
    det = linalg.det
    slogdet = linalg.slogdet
    matrix_power = linalg.matrix_power
    solve = linalg.solve
    cholesky_solve = linalg.cholesky_solve
    lstsq = linalg.lstsq
    pinv = linalg.pinv
    qr = linalg.qr
    eigvalsh = linalg.eigvalsh
    eig = linalg.eig
    eigvals = linalg.eigvals
    lu = linalg.lu
    lu_unpack = linalg.lu_unpack
    cholesky_inverse = linalg.cholesky_inverse
    cond = linalg.cond
    cov = linalg.cov
    corrcoef = linalg.corrcoef
    abs = ops.abs
    acos = ops.acos
    acosh = ops.acosh
    add = ops.add
    addmm = ops.addmm
    all = ops.all
    allclose = ops.allclose
    amax = ops.amax
    amin = ops.amin
    angle = ops.angle
    any = ops.any
    argmax = ops.argmax
    argmin = ops.argmin
    argsort = ops.argsort
    argwhere = ops.argwhere
    as_complex = ops.as_complex
    as_real = ops.as_real
    as_strided = ops.as_strided
    asin = ops.asin
    asinh = ops.asinh
    atan = ops.atan
    atan2 = ops.atan2
    atanh = ops.atanh
    atleast_1d = ops.atleast_1d
    atleast_2d = ops.atleast_2d
    atleast_3d = ops.atleast_3d
    baddbmm = ops.baddbmm
    bernoulli = ops.bernoulli
    bincount = ops.bincount
    bitwise_and = ops.bitwise_and
    bitwise_invert = ops.bitwise_invert
    bitwise_left_shift = ops.bitwise_left_shift
    bitwise_not = ops.bitwise_not
    bitwise_or = ops.bitwise_or
    bitwise_right_shift = ops.bitwise_right_shift
    bitwise_xor = ops.bitwise_xor
    bmm = ops.bmm
    broadcast_to = ops.broadcast_to
    bucketize = ops.bucketize
    cast = ops.cast
    cdist = ops.cdist
    ceil = ops.ceil
    cholesky = ops.cholesky
    chunk = ops.chunk
    clip = ops.clip
    clone = ops.clone
    combinations = ops.combinations
    conj = ops.conj
    copysign = ops.copysign
    cos = ops.cos
    cosh = ops.cosh
    count_nonzero = ops.count_nonzero
    cross = ops.cross
    cummax = ops.cummax
    cummin = ops.cummin
    cumprod = ops.cumprod
    cumsum = ops.cumsum
    cumulative_trapezoid = ops.cumulative_trapezoid
    deg2rad = ops.deg2rad
    diag = ops.diag
    diag_embed = ops.diag_embed
    diagflat = ops.diagflat
    diagonal = ops.diagonal
    diagonal_scatter = ops.diagonal_scatter
    diff = ops.diff
    digamma = ops.digamma
    dist = ops.dist
    divide = ops.divide
    dot = ops.dot
    dsplit = ops.dsplit
    equal = ops.equal
    equal_all = ops.equal_all
    erf = ops.erf
    erfc = ops.erfc
    erfinv = ops.erfinv
    exp = ops.exp
    expand_as = ops.expand_as
    expm1 = ops.expm1
    fill_diagonal_tensor = ops.fill_diagonal_tensor
    flatten = ops.flatten
    floor = ops.floor
    floor_divide = ops.floor_divide
    floor_mod = ops.floor_mod
    fmax = ops.fmax
    fmin = ops.fmin
    frac = ops.frac
    frexp = ops.frexp
    gammainc = ops.gammainc
    gammaincc = ops.gammaincc
    gammaln = ops.gammaln
    gather = ops.gather
    gather_nd = ops.gather_nd
    gcd = ops.gcd
    greater = ops.greater
    greater_equal = ops.greater_equal
    greater_than = ops.greater_than
    heaviside = ops.heaviside
    histogram = ops.histogram
    histogram_bin_edges = ops.histogram_bin_edges
    histogramdd = ops.histogramdd
    hsplit = ops.hsplit
    hypot = ops.hypot
    i0 = ops.i0
    i0e = ops.i0e
    i1 = ops.i1
    i1e = ops.i1e
    imag = ops.imag
    increment = ops.increment
    index_add = ops.index_add
    index_fill = ops.index_fill
    index_put = ops.index_put
    index_sample = ops.index_sample
    index_select = ops.index_select
    inner = ops.inner
    inverse = ops.inverse
    is_complex = ops.is_complex
    is_empty = ops.is_empty
    is_floating_point = ops.is_floating_point
    is_integer = ops.is_integer
    is_tensor = ops.is_tensor
    isclose = ops.isclose
    isfinite = ops.isfinite
    isin = ops.isin
    isinf = ops.isinf
    isnan = ops.isnan
    isneginf = ops.isneginf
    isposinf = ops.isposinf
    isreal = ops.isreal
    kron = ops.kron
    kthvalue = ops.kthvalue
    lcm = ops.lcm
    ldexp = ops.ldexp
    lerp = ops.lerp
    less = ops.less
    less_equal = ops.less_equal
    less_than = ops.less_than
    lgamma = ops.lgamma
    log = ops.log
    log10 = ops.log10
    log1p = ops.log1p
    log2 = ops.log2
    logaddexp = ops.logaddexp
    logcumsumexp = ops.logcumsumexp
    logical_and = ops.logical_and
    logical_not = ops.logical_not
    logical_or = ops.logical_or
    logical_xor = ops.logical_xor
    logit = ops.logit
    logsumexp = ops.logsumexp
    masked_fill = ops.masked_fill
    masked_scatter = ops.masked_scatter
    masked_select = ops.masked_select
    matmul = ops.matmul
    matrix_transpose = ops.matrix_transpose
    max = ops.max
    maximum = ops.maximum
    mean = ops.mean
    median = ops.median
    min = ops.min
    minimum = ops.minimum
    mm = ops.mm
    mod = ops.mod
    mode = ops.mode
    moveaxis = ops.moveaxis
    msort = ops.msort
    multigammaln = ops.multigammaln
    multinomial = ops.multinomial
    multiply = ops.multiply
    mv = ops.mv
    nan_to_num = ops.nan_to_num
    nanmean = ops.nanmean
    nanmedian = ops.nanmedian
    nanquantile = ops.nanquantile
    nansum = ops.nansum
    narrow = ops.narrow
    neg = ops.neg
    negative = ops.negative
    nextafter = ops.nextafter
    nonzero = ops.nonzero
    norm = ops.norm
    not_equal = ops.not_equal
    numel = ops.numel
    outer = ops.outer
    polar = ops.polar
    polygamma = ops.polygamma
    pow = ops.pow
    prod = ops.prod
    put_along_axis = ops.put_along_axis
    quantile = ops.quantile
    rad2deg = ops.rad2deg
    rank = ops.rank
    ravel = ops.ravel
    real = ops.real
    reciprocal = ops.reciprocal
    reduce_as = ops.reduce_as
    remainder = ops.remainder
    renorm = ops.renorm
    repeat_interleave = ops.repeat_interleave
    reverse = ops.reverse
    roll = ops.roll
    rot90 = ops.rot90
    round = ops.round
    rsqrt = ops.rsqrt
    scale = ops.scale
    scatter = ops.scatter
    scatter_add = ops.scatter_add
    scatter_nd = ops.scatter_nd
    scatter_nd_add = ops.scatter_nd_add
    scatter_reduce = ops.scatter_reduce
    select_scatter = ops.select_scatter
    sgn = ops.sgn
    sigmoid = ops.sigmoid
    sign = ops.sign
    signbit = ops.signbit
    sin = ops.sin
    sinc = ops.sinc
    sinh = ops.sinh
    slice = ops.slice
    slice_scatter = ops.slice_scatter
    sort = ops.sort
    split = ops.split
    sqrt = ops.sqrt
    square = ops.square
    squeeze = ops.squeeze
    stanh = ops.stanh
    std = ops.std
    strided_slice = ops.strided_slice
    subtract = ops.subtract
    sum = ops.sum
    swapaxes = ops.swapaxes
    swapdims = ops.swapdims
    t = ops.t
    take = ops.take
    take_along_axis = ops.take_along_axis
    take_along_dim = ops.take_along_dim
    tan = ops.tan
    tanh = ops.tanh
    tensor_split = ops.tensor_split
    tensordot = ops.tensordot
    topk = ops.topk
    trace = ops.trace
    trapezoid = ops.trapezoid
    tril = ops.tril
    triu = ops.triu
    true_divide = ops.true_divide
    trunc = ops.trunc
    unbind = ops.unbind
    unflatten = ops.unflatten
    unfold = ops.unfold
    unique = ops.unique
    unique_consecutive = ops.unique_consecutive
    unsqueeze = ops.unsqueeze
    unstack = ops.unstack
    vander = ops.vander
    var = ops.var
    view_as_complex = ops.view_as_complex
    view_as_real = ops.view_as_real
    vsplit = ops.vsplit
    where = ops.where
    xlogy = ops.xlogy

    apply_ = in_place.apply_
    copy_ = in_place.copy_
    detach_ = in_place.detach_
    fill_ = in_place.fill_
    fill_diagonal_ = in_place.fill_diagonal_
    zero_ = in_place.zero_


def bind() -> None:
    """Give `Tensor` its methods."""
    inherited = vars(TorchHabits) | vars(SparsityMethods) | VARIANTS
    members = inherited | vars(TensorMethods) | {"apply": _apply}
    for name, attribute in members.items():
        if name not in ("__module__", "__doc__", "__slots__"):
            setattr(Tensor, name, attribute)
