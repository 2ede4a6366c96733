"""NumPy arrays as arguments: they are copied, unsigned ones index, and masked ones are refused."""

import gc
import itertools
import tracemalloc
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import framework as fw
import prim
from framework.autojac import aggregation
from framework.nn import functional as F

compiled = fw.jit.to_static(full_graph=True)
modes = pytest.mark.parametrize("mode", [lambda f: f, compiled], ids=["eager", "compiled"])
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]


def leaf(values):
    return fw.to_tensor(np.asarray(values, "float32"), stop_gradient=False)


def matrix(seed):
    return (np.random.default_rng(seed).uniform(0.1, 0.4, (3, 3)) + np.eye(3) / 2).astype("float32")


def public_functions():
    spaces = [vars(module) for module in (fw.ops, fw.linalg, F)]
    for space in spaces:
        yield from ((name, space[name]) for name in space["__all__"])
    yield from ((f"prim.{name}", op) for name, op in prim.ops().items() if not op.effectful)
    for name in ("add", "sub", "mul", "truediv", "pow", "mod", "matmul", "getitem"):
        yield name, getattr(fw.Tensor, f"__{name}__")
        if hasattr(fw.Tensor, f"__r{name}__"):
            yield f"reflected {name}", getattr(fw.Tensor, f"__r{name}__")


def argument_lists():
    """Every short list of a tensor (None) and of arrays of floats, indices or flags."""
    makers = [lambda: matrix(1), lambda: np.array([2, 0, 2]), lambda: matrix(2) > 0.3]
    for count in (1, 2):
        for chosen in itertools.product(makers, repeat=count):
            for position in range(count + 1):
                yield [*chosen[:position], None, *chosen[position:]]


def gradient_through(function, makers, refill):
    x = leaf(matrix(0))
    arguments = [x * 1 if make is None else make() for make in makers]
    fw.seed(0)
    total = (fw.tree.leaves(function(*arguments))[0] ** 2).sum()
    for array in arguments:
        if refill and isinstance(array, np.ndarray):
            array[:] = ~array if array.dtype == bool else 1
    return fw.grad(total, x)[0].numpy()


def test_no_function_keeps_a_callers_array_on_the_tape():
    checked = set()
    for (name, function), makers in itertools.product(public_functions(), argument_lists()):
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = gradient_through(function, makers, refill=False)
        except Exception:
            continue  # These are not arguments that it takes.
        assert_array_equal(gradient_through(function, makers, refill=True), expected, name)
        checked.add(name)
    assert {"mul", "reflected truediv", "where", "gather", "linear", "prim.multiply"} <= checked
    assert len(checked) > 90


@modes
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_batch_that_is_refilled_before_backward(mode, size):
    w = leaf(np.ones(size))
    batch = np.empty(size, "float32")
    weighted = mode(lambda w, batch: w * batch)
    total = 0
    for value in (2, 3, 10):
        batch[:] = value
        total = total + weighted(w, batch)
    total.backward()
    assert_array_equal(w.grad.numpy(), 15)


def test_seeds_and_tangents_are_copied():
    x = leaf([1, 2])
    seed = np.full(2, 3, "float32")
    (slope,) = fw.grad(x * x, x, seed, create_graph=True)
    _, tangent = fw.func.jvp(lambda y: y * y, (x,), (seed,))
    seed[:] = 0
    assert fw.grad(slope, x)[0].tolist() == fw.grad(tangent, x)[0].tolist() == [6, 6]


def test_a_pylayer_saves_a_copy():
    class Scale(fw.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(factor)
            return x * factor

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensor()[0]

    x = leaf([1])
    factor = np.full(1, 3, "float32")
    y = Scale.apply(x, factor)
    factor[:] = 0
    assert fw.grad(y, x)[0].tolist() == [3]


@pytest.mark.parametrize("convert", [lambda a: a, fw.to_tensor, np.transpose])
def test_traces_share_an_array_that_they_capture(convert):
    table = np.ones((1024, 1024), "float32")
    f = compiled(lambda x, k: (x * convert(table)).sum() * k)
    f(fw.ones([]), 0)
    tracemalloc.start()
    try:
        results = [float(f(fw.ones([]), k)) for k in range(1, 9)]
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert results == [k * table.size for k in range(1, 9)]
    assert held < table.nbytes


def test_arrays_with_one_checksum_are_not_confused(monkeypatch):
    monkeypatch.setattr("zlib.crc32", lambda data: 0)
    zeros = np.zeros(50_000, "float32")
    functions = [compiled(lambda x, a=a: x / a) for a in (zeros, -zeros)]
    assert [float(f(fw.ones([]))[0]) for f in functions] == [np.inf, -np.inf]


@modes
@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_indices(mode, dtype):
    values = np.arange(12, dtype="float32").reshape(3, 4)
    index = np.array([2, 0, 2], dtype)

    def look_up(x, index):
        written = x.clone()
        written[index[:2]] = -1
        return [
            x[index],
            x[index, index],
            fw.gather(x, index),
            fw.index_select(x, index, 1),
            fw.take_along_axis(x, index[:, None], 1),
            F.embedding(index, x),
            F.one_hot(index, 3),
            written,
        ]

    expected = [
        values[index],
        values[index, index],
        values[index],
        values[:, index],
        np.take_along_axis(values, index[:, None].astype(int), 1),
        values[index],
        np.eye(3)[index],
        np.where([[True], [False], [True]], -1, values),
    ]
    for found, wanted in zip(mode(look_up)(fw.to_tensor(values), index), expected, strict=True):
        assert_array_equal(found.numpy(), wanted)


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_numbers_do_not_wrap(dtype):
    one = np.dtype(dtype).type(1)
    x = fw.arange(9).reshape([3, 3])
    assert x[one].tolist() == x[[one, -1]][0].tolist() == [3, 4, 5]
    assert fw.diagonal(x, one).tolist() == [1, 5]
    assert fw.triu_indices(one + one, offset=one).tolist() == [[0], [1]]


def test_an_unsigned_value_beyond_int64_is_refused():
    with pytest.raises(TypeError, match="too large for int64"):
        fw.arange(3)[np.array([2**64 - 1], "uint64")]


@pytest.mark.parametrize(
    "use",
    [
        fw.to_tensor,
        fw.from_dlpack,
        lambda a: fw.to_tensor([a, a]),
        lambda a: fw.ones([2]) * a,
        lambda a: prim.multiply(fw.ones([2]), a),
        lambda a: fw.ones([2]).set_value(a),
        lambda a: fw.ones([3])[a.astype(int)],
        lambda a: fw.zeros(a.astype(int)),
        lambda a: compiled(lambda x: x * 2)(a),
        lambda a: fw.func.grad(lambda x: x.sum())(a),
        fw.nn.initializer.Assign,
        aggregation.Constant,
    ],
)
def test_a_masked_array_is_refused(use):
    with pytest.raises(TypeError, match=r"masked array.*filled"):
        use(np.ma.array([1, 2], "float32", mask=[False, True]))


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}])
def test_from_dlpack_copies_a_capsule_once(options):
    source = np.arange(6.0).reshape(2, 3).T
    capsule = source.__dlpack__(**options)
    x = fw.from_dlpack(capsule)
    source[:] = 0
    assert x.tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(ValueError, match="consumed"):
        fw.from_dlpack(capsule)


def test_from_dlpack_refuses_anything_else():
    with pytest.raises(TypeError, match=r"capsule or an object.*not a list"):
        fw.from_dlpack([1.0])
