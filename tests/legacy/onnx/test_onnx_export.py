import contextlib
import functools
import io

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import framework as fw
import prim
from framework.onnx.elementary import FOR_EVERY_DTYPE, FOR_FLOAT64
from framework.static import InputSpec

RNG = np.random.default_rng(0)
WITHOUT_EQUIVALENT = [
    *("cholesky", "cofactors", "det", "eigh", "pinv", "qr", "slogdet", "solve", "svd"),
    *("bessel_i", "erfinv", "lgamma", "polygamma", "random_normal", "random_uniform"),
    *("binomial_quantile", "gamma_quantile", "incomplete_gamma", "poisson_quantile"),
    *("as_complex", "as_real", "conj", "eig", "exchanged_order", "fft", "irfft", "lu", "rfft"),
]
PRIMITIVES = [
    name for name, op in vars(prim).items() if prim.ops().get(name) is op and op.is_primitive
]


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def exported(function, specs, **options):
    fw.onnx.export(function, buffer := io.BytesIO(), specs, **options)
    onnx.checker.check_model(buffer.getvalue(), full_check=True)
    runtime = session(buffer.getvalue())
    return lambda *arrays: runtime.run(
        None, {x.name: a for x, a in zip(runtime.get_inputs(), arrays, strict=True)}
    )


def assert_matches_eager(function, specs, *calls, rtol=1e-5, atol=1e-5, **options):
    run = exported(function, specs, **options)
    for arrays in calls:
        tensors = [fw.to_tensor(array, stop_gradient=array.dtype.kind != "f") for array in arrays]
        for got, expected in zip(
            run(*arrays), fw.core.tree.flatten(function(*tensors))[0], strict=True
        ):
            assert_allclose(got, expected.numpy(), rtol=rtol, atol=atol, strict=True)


def batches(*shape, sizes=(1, 5), dtype="float32"):
    return [[RNG.normal(size=(size, *shape)).astype(dtype)] for size in sizes]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 4e-3), ("float32", 1e-5), ("float64", 1e-13)]
)
@pytest.mark.parametrize("name", [name for name in PRIMITIVES if name not in WITHOUT_EQUIVALENT])
def test_every_primitive(name, dtype, tolerance):
    op = prim.ops()[name]
    for sample in op.samples:
        arrays = sample.draw(np.random.default_rng(0), np.dtype(dtype))

        def function(*xs, attrs=sample.attrs):
            return op(*xs, **attrs) if xs else fw.to_tensor(op(**attrs))

        assert_matches_eager(function, arrays, arrays, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", [name for name in WITHOUT_EQUIVALENT if name in PRIMITIVES])
def test_an_op_without_an_equivalent_is_named(name, tmp_path):
    sample = prim.ops()[name].samples[0]
    with pytest.raises(NotImplementedError, match=f"'{name}', used at .*test_onnx_export"):
        fw.onnx.export(
            lambda *xs: prim.ops()[name](*xs, **sample.attrs), tmp_path / "model", sample.draw(RNG)
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 3e-5), ("float64", 1e-13)])
@pytest.mark.parametrize("name", sorted({*FOR_EVERY_DTYPE, *FOR_FLOAT64} - {"logarithm", "power"}))
def test_formulas_keep_their_digits_from_tiny_to_huge(name, dtype, rtol):
    op = prim.ops()[name]
    sizes = np.array(
        [0, 1e-20, 1e-7, 1e-3, 0.3, 0.999, 1, 1.001, 1.999, 2.001, 3, 7, 20]
        + [1e12, np.inf] * (name != "tan")
    )
    points = np.concatenate([sizes, -sizes]).astype(dtype)
    arrays = [points] if len(op.partials) == 1 else [points[:-1, None], points[np.isfinite(points)]]
    assert_matches_eager(op, arrays, arrays, rtol=rtol, atol=1e-37)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int32", "int64", "float32"])
def test_integer_and_bool_arithmetic(dtype):
    def function(x, y):
        exact = [x + y, x * y, fw.maximum(x, y), fw.where(x > y, x, y), x != y, x.max(), x[::-2]]
        return exact if dtype == "bool" else [*exact, x // y, x % y, x - y]

    arrays = [
        np.array(values).astype(dtype)
        for values in ([7, -7, 7, -7, 100, 3], [2, 2, -2, -2, 100, 0])
    ]
    assert_matches_eager(function, arrays, arrays, rtol=0, atol=0)


@pytest.mark.parametrize("opset_version", [18, 21])
def test_a_fourth_order_residual_with_a_dynamic_batch(opset_version):
    net = fw.nn.Sequential(
        fw.nn.Linear(2, 8), fw.nn.Tanh(), fw.nn.Linear(8, 8), fw.nn.GELU(), fw.nn.Linear(8, 1)
    )
    net.to(dtype="float64")

    def residual(x):
        orders = [net(x)]
        for _ in range(4):
            orders.append(fw.grad(orders[-1], x, create_graph=True)[0][:, :1])
        return orders[4] - orders[0] * orders[1]

    calls = batches(2, sizes=(0, 1, 7), dtype="float64")
    assert_matches_eager(
        residual, [InputSpec([None, 2], "float64")], *calls, atol=1e-12, opset_version=opset_version
    )


def test_dynamic_sizes_in_means_slices_and_broadcasts():
    def function(x, y):
        slopes = fw.grad((x * y).mean() + (x[::-2] ** 2).sum() + x[1:].sum(), [x, y])
        return *slopes, x.reshape([-1]), fw.concat([x, y])[::2], x[x > 0]

    calls = [[*a, *b] for a in batches(2, sizes=(1, 4)) for b in batches(2, sizes=(1, 4))]
    assert_matches_eager(function, [InputSpec([None, 2])] * 2, *calls)


def test_a_cnn_is_exported_as_after_eval_with_its_saliency():
    nn = fw.nn
    net = nn.Sequential(
        *[
            nn.Conv2D(1, 3, 3, padding=1),
            nn.BatchNorm2D(3),
            nn.ReLU(),
            nn.MaxPool2D(2),
            nn.Dropout(0.5),
        ],
        *[nn.Flatten(), nn.Linear(12, 2), nn.Softmax()],
    )
    (images,), _ = calls = batches(1, 4, 4, sizes=(3, 1))
    net(fw.to_tensor(images))
    run = exported(net, [InputSpec([None, 1, 4, 4])])
    assert net.training
    assert_allclose(run(images)[0], net.eval()(fw.to_tensor(images)).numpy(), atol=1e-6)
    assert_matches_eager(lambda x: fw.grad(net(x)[:, 0], x), [InputSpec([None, 1, 4, 4])], *calls)


def test_branches_and_loops_with_their_gradients():
    def function(x):
        y = fw.static.nn.cond(x.sum() > 0, lambda: fw.sin(x), lambda: x * x)
        total, steps = fw.func.scan(
            lambda carry, row: (fw.tanh(carry + row), carry * row), fw.ones([2]), y
        )
        (grown,) = fw.static.nn.while_loop(
            lambda z: z.abs().sum() < 9, lambda z: [2 * z], [total], max_iterations=20
        )
        return steps, grown, fw.grad(grown.sum() + fw.recompute(fw.exp, steps).sum(), x)

    (rows,) = batches(2, sizes=[3])[0]
    assert_matches_eager(
        function, [InputSpec([None, 2])], [rows], [-rows], [rows[:1]], [rows[:0]], atol=1e-4
    )


def with_an_empty_axis(op):
    """Yield the op's samples, with all the axes of one length emptied, where they still fit it."""
    for sample in op.samples:
        arrays = sample.draw(np.random.default_rng(0), np.dtype("float32"))
        for length in {size for x in arrays for size in x.shape}:
            emptied = [x[(*(slice(0 if n == length else n) for n in x.shape), ...)] for x in arrays]
            with contextlib.suppress(ValueError, IndexError):
                op.result_type(emptied, sample.attrs)
                op(*emptied, **sample.attrs)
                yield emptied, sample.attrs


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in PRIMITIVES
        if name not in WITHOUT_EQUIVALENT and any(with_an_empty_axis(prim.ops()[name]))
    ],
)
def test_every_primitive_with_an_empty_axis(name):
    op = prim.ops()[name]
    for arrays, attrs in with_an_empty_axis(op):
        assert_matches_eager(functools.partial(op, **attrs), arrays, arrays)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: [fw.sort(x, 0), fw.sort(x, 1), fw.topk(x, 0)[0]],
        lambda x: [*fw.cummax(x, 0), *fw.cummin(x, 1), fw.cumprod(x, 1)],
        lambda x: [x.sum(1, keepdim=True) ** 2],
        lambda x: [x.sum(0), fw.logsumexp(x, 1), x.T @ x, x @ x.T],
        lambda x: [fw.take_along_axis(x, fw.argsort(x), 1), x[x > 0], x[::-2, 1:]],
        lambda x: [fw.nn.functional.pad(x, [1, 1, 2, 0]), fw.tile(x, [2, 0])],
        lambda x: fw.func.scan(lambda total, row: (total + row, fw.sort(total)), x.sum(0), x),
    ],
    ids=["sorting", "running", "broadcast", "sums", "indexing", "padding", "scan"],
)
def test_an_empty_axis_may_be_declared_or_fed(function, shape):
    def with_gradient(x):
        results = function(x)
        return results, fw.grad(sum(y.sum() for y in results if not y.stop_gradient), x)

    for declared in (shape, [None, None], [None if size else 0 for size in shape]):
        assert_matches_eager(with_gradient, [InputSpec(declared)], [np.ones(shape, "float32")])


def test_the_position_of_a_scalar_has_no_coordinates():
    calls = [[np.array(value, "float32")] for value in (0, 2)]
    assert_matches_eager(fw.nonzero, calls[0], *calls)


def test_names_and_paths(tmp_path):
    layer = fw.nn.Linear(2, 1)
    fw.onnx.export(
        lambda points, v0: {"u": layer(points) + v0},
        tmp_path / "é 1",
        [InputSpec([None, 2]), fw.ones([1])],
    )
    runtime = session((tmp_path / "é 1.onnx").read_bytes())
    assert [(x.name, x.shape) for x in runtime.get_inputs()] == [
        ("points", ["size_0", 2]),
        ("v0", [1]),
    ]
    assert [(x.name, x.shape) for x in runtime.get_outputs()] == [("u", ["size_0", 1])]


def test_dropout_is_off_and_other_draws_are_refused():
    ones = np.ones(9, "float32")
    assert exported(fw.nn.functional.dropout, [ones])(ones)[0].tolist() == [1] * 9
    with pytest.raises(NotImplementedError, match="random"):
        exported(lambda x: x + fw.rand([9]), [ones])
