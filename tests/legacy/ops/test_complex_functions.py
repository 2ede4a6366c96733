"""Complex tensors in the public functions, against NumPy and SciPy."""

import contextlib
import io

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import framework as fw
import prim
from framework import linalg

RNG = np.random.default_rng(0)
Z, W = RNG.normal(size=(2, 3, 3)) + 1j * RNG.normal(size=(2, 3, 3))
X = RNG.normal(size=(3, 3))
HERMITIAN = Z @ Z.conj().T + np.eye(3)


def hermitian(z):
    return z @ z.conj().mT + fw.eye(3, dtype="float64")


CASES = {
    "abs": (fw.abs, np.abs, Z),
    "angle": (fw.angle, np.angle, Z),
    "real": (fw.real, np.real, Z),
    "imag": (fw.imag, np.imag, Z),
    "conj": (fw.conj, np.conj, Z),
    "sgn": (fw.sgn, np.sign, Z),
    "round": (lambda z: fw.round(z, 1), lambda z: np.round(z, 1), Z),
    "complex": (fw.complex, lambda a, b: a + 1j * b, X, X[0]),
    "polar": (fw.polar, lambda r, t: r * np.exp(1j * t), X, X[0]),
    "mixed": (lambda z, x: (2 - 1j) * z / x + 1j**x, lambda z, x: (2 - 1j) * z / x + 1j**x, Z, X),
    "mean": (lambda z: z.mean(0), lambda z: z.mean(0), Z),
    "einsum": (
        lambda z, x: fw.einsum("ij,kj->ki", z, x),
        lambda z, x: np.einsum("ij,kj->ki", z, x),
        Z,
        X,
    ),
    "norm": (lambda z: z.norm(axis=0, keepdim=True), lambda z: np.linalg.norm(z, 2, 0, True), Z),
    "norm_3": (lambda z: z.norm(3), lambda z: np.linalg.vector_norm(z, ord=3), Z),
    "matrix_norm": (linalg.matrix_norm, np.linalg.matrix_norm, Z),
    "products": (lambda z, x: (z @ x).mv(x[0]).dot(x[1]), lambda z, x: z @ x @ x[0] @ x[1], Z, X),
    "vecdot": (linalg.vecdot, np.vecdot, Z, W),
    "inv": (linalg.inv, np.linalg.inv, Z),
    "det": (linalg.det, np.linalg.det, Z),
    "slogdet": (linalg.slogdet, lambda z: np.array(np.linalg.slogdet(z)), Z),
    "pinv": (linalg.pinv, np.linalg.pinv, Z[:2]),
    "lstsq": (
        lambda z, w: linalg.lstsq(z, w, driver="gels")[:2],
        lambda z, w: np.linalg.lstsq(z, w)[:2],
        Z[:, :2],
        W[:, :1],
    ),
    "qr": (linalg.qr, lambda z: tuple(np.linalg.qr(z)), Z[:2]),
    "svdvals": (linalg.svdvals, np.linalg.svdvals, Z),
    "eigvalsh": (
        lambda z: linalg.eigvalsh(hermitian(z)),
        lambda _: np.linalg.eigvalsh(HERMITIAN),
        Z,
    ),
    "cholesky_inverse": (
        lambda z: linalg.cholesky_inverse(linalg.cholesky(hermitian(z), True), True),
        lambda _: np.linalg.inv(HERMITIAN),
        Z,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    function, reference, *args = CASES[name]
    fw.testing.check_op(function, reference, args)
    fw.testing.check_vjp(function, args, order=1)


def test_the_matrix_exponential():
    assert_allclose(linalg.matrix_exp(Z), scipy.linalg.expm(Z))


@pytest.mark.parametrize("full_matrices", [False, True])
def test_singular_vectors_are_unitary_and_give_the_matrix_back(full_matrices):
    u, values, vh = (x.numpy() for x in linalg.svd(Z[:2], full_matrices))
    assert_allclose(u * values @ vh[:2], Z[:2])
    assert_allclose(vh @ vh.conj().T, np.eye(len(vh)), atol=1e-14)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [(1j, "complex64"), ([1, 2j], "complex64"), (Z, "complex128"), (np.complex64(1), "complex64")],
)
def test_the_dtype_of_data(data, dtype):
    assert fw.to_tensor(data).dtype == dtype


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        ("float32", 1j, "complex64"),
        ("float64", 1j, "complex128"),
        ("int64", 1j, "complex64"),
        ("complex64", 0.5, "complex64"),
        ("complex64", np.ones(1), "complex128"),
        ("complex64", np.ones(()), "complex64"),
        ("float64", [1j], "complex128"),
        ("complex128", np.ones(1, "int32"), "complex128"),
    ],
)
def test_promotion(first, second, dtype):
    x = fw.ones([1], first)
    assert (x * second).dtype == (second + x).dtype == dtype


def test_a_python_complex_keeps_its_digits():
    assert (fw.ones([], "float64") * (0.1 + 0.2j)).item() == 0.1 + 0.2j


def test_an_imaginary_part_is_dropped_only_by_a_cast():
    real = fw.zeros([3], "float64")
    for lossy in (
        lambda: real.__setitem__(0, 1j),
        lambda: real.__setitem__(slice(None), fw.to_tensor(Z[0])),
        lambda: real.set_value(fw.to_tensor(Z[0])),
        lambda: real.set_value(Z[0]),
        lambda: real.add_(Z[0]),
        lambda: fw.full([1], 1j, "float32"),
        lambda: fw.to_tensor(Z, "float64"),
        lambda: fw.histogram(Z),
        lambda: fw.var(Z),
        lambda: fw.func.jvp(fw.sin, [X], [Z]),
        lambda: fw.to_tensor(X, stop_gradient=False).backward(fw.to_tensor(Z)),
    ):
        with pytest.raises(prim.DTypeError):
            lossy()
    assert not real.any()
    assert_allclose(fw.to_tensor(Z).astype("float64"), Z.real)
    assert fw.to_tensor([1j, 0]).astype("bool").tolist() == [True, False]


def test_special_values():
    z = np.array([1 + 1e308j * 1.5, complex(np.nan, np.inf), complex(1, np.nan), 0])
    for name in ("isfinite", "isinf", "isnan", "isreal", "nan_to_num"):
        np.testing.assert_array_equal(getattr(fw, name)(z), getattr(np, name)(z), name)
    zero = fw.zeros([1], "complex64", requires_grad=True)
    for function in (fw.abs, fw.angle, fw.sgn, fw.norm):
        assert fw.grad(function(zero), zero)[0].item() == 0


def test_draws_have_the_usual_moments():
    fw.seed(0)
    assert float(fw.randn([20000], "complex64").abs().square().mean()) == pytest.approx(1, abs=0.03)
    assert fw.rand([20000], "complex128").mean().item() == pytest.approx(0.5 + 0.5j, abs=0.02)


def functions_of(module):
    found = (getattr(module, name) for name in module.__all__ if not name.endswith("_"))
    return [f for f in found if callable(f) and not isinstance(f, type)]


@pytest.mark.filterwarnings("error::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("module", [fw.ops, linalg, fw.nn.functional], ids=lambda m: m.__name__)
def test_no_function_orders_complex_numbers_as_numpy_would(module):
    """A graph refuses that by its types, so eager code must not accept more than a graph does."""
    accepted, faults = 0, []
    for function in functions_of(module):
        if function is fw.set_printoptions:
            continue
        for arrays in ([Z], [Z, W], [Z, W, Z]):
            try:
                function(*map(fw.to_tensor, arrays))
            except np.exceptions.ComplexWarning:
                faults.append(function.__name__)
            except (TypeError, ValueError, IndexError, AttributeError):
                continue
            accepted += 1
            try:
                with contextlib.suppress(prim.errors.NotConcreteError):
                    fw.jit.to_static(function, full_graph=True)(*map(fw.to_tensor, arrays))
            except prim.DTypeError:
                faults.append(function.__name__)
    assert accepted
    assert not faults


def test_complex_values_are_stored(tmp_path):
    state = {
        "z": fw.to_tensor(Z.T),
        "narrow": np.complex64(1j),
        "number": complex(np.inf, 2),
        "x": X,
    }
    file = io.BytesIO()
    fw.save(state, file)
    file.seek(0)
    fw.testing.assert_trees_all_equal(fw.load(file), state, strict=True)

    def spectrum(z):
        return fw.fft.fft(z * (1 + 2j))

    fw.jit.save(spectrum, tmp_path / "model", [fw.static.InputSpec([None, 3], "complex128")])
    assert_allclose(fw.jit.load(tmp_path / "model")(Z[:2]), np.fft.fft(Z[:2] * (1 + 2j)))


def test_another_library_s_complex_file_opens():
    header = b'{"z":{"dtype":"C64","shape":[1],"data_offsets":[0,8]}}'
    content = len(header).to_bytes(8, "little") + header + np.complex64(1 + 2j).tobytes()
    assert fw.load(io.BytesIO(content))["z"].tolist() == [1 + 2j]
