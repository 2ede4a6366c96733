"""The Jacobian that Levenberg-Marquardt derives, against central differences of eager code."""

import numpy as np
import pytest

import framework as fw
from framework.compiler.conditions import NO_PRECAUTIONS
from framework.compiler.options import current_options
from framework.compiler.pipeline import expand_differentiably
from framework.func import laplacian, vmap
from framework.optimizer.least_squares import jacobian, normal_equations
from framework.optimizer.least_squares.cones import Cone, Cutter, size_of
from framework.optimizer.least_squares.recording import record
from framework.optimizer.least_squares.residuals import Residuals
from framework.optimizer.least_squares.subspace import Subspace
from tests.stepping import leaf

RNG = np.random.default_rng(0)
POINTS = RNG.uniform(-1, 1, (12, 2))
KERNEL = RNG.normal(size=(12, 12))
START = [RNG.normal(size=shape) for shape in [(2, 4), (4,), (4, 2), ()]]


class Model:
    def __init__(self):
        self.params = self.w, self.b, self.v, self.c = list(map(leaf, START))

    def __call__(self, x=None):
        return fw.tanh((leaf(POINTS) if x is None else x) @ self.w + self.b) @ self.v

    def equation(self):
        x = leaf(POINTS)
        u = self(x)[:, :1]
        (slopes,) = fw.grad(u, x, create_graph=True)
        u_xx = fw.grad(slopes[:, :1], x, create_graph=True)[0][:, :1]
        return slopes[:, 1:] + u * slopes[:, :1] - fw.exp(self.c) * u_xx


class Cube(fw.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensor()[0] ** 2 * g


def normalised_batch(m):
    x = leaf(POINTS)
    hidden = fw.tanh(x @ m.w + m.b)
    u = ((hidden - hidden.mean(0)) / hidden.std(0)) @ m.v
    return fw.grad(u**3, x, create_graph=True)[0]


def masked_root(m):
    u = m()
    return fw.concat([fw.where(u > 0, fw.sqrt(u), u), u])


def trajectory(m):
    def advance(x, _):
        x = x + 0.1 * m(x)
        return x, x

    return fw.func.scan(advance, fw.to_tensor(POINTS[:3]), fw.zeros([4]))[1]


def joined_batch(m):
    x = leaf(POINTS)
    u = m(x)
    return fw.grad(u, x, create_graph=True)[0][:8], u[8:] - 1


ROWS_APART = {
    "nested grad": lambda m: m.equation(),
    "a tree": lambda m: {"inside": m.equation(), "rim": (m()[:3], [m()[5]])},
    "joined and scaled": lambda m: fw.concat([m.equation().flatten(), m().flatten()]) / 3,
    "stacked": lambda m: fw.stack([m.equation()[:, 0], m()[:, 1]]),
    "joined batch": joined_batch,
    "periodic": lambda m: m()[:6] - m()[6:].flip(0),
    "stencil": lambda m: fw.diff(m(), n=2, axis=0),
    "look-up": lambda m: m()[fw.to_tensor([3, -1, 3])] * m.v[fw.to_tensor([0, 1, 1])],
    "mask of data": lambda m: m.equation()[fw.to_tensor(POINTS)[:, 0] > 0],
    "padded": lambda m: fw.nn.functional.pad(m(), [1, 2, 0, 0]) + 1,
    "vmap": lambda m: vmap(laplacian(lambda x: m(x)[0]))(fw.to_tensor(POINTS)),
    "grid": lambda m: m(fw.to_tensor(POINTS.reshape(3, 4, 2))),
    "weight norm": lambda m: fw.tanh(fw.to_tensor(POINTS) @ (m.w / m.w.norm(axis=0))),
    "parameters themselves": lambda m: [m.w, m.w, 0.1 * m.b, m.c, m.v.T],
    "constants and nothing": lambda m: [fw.ones([2], "float64"), m()[:0], m()],
    "branch not taken": masked_root,
}
COUPLED = {
    "mean": lambda m: m.equation() * m().mean(),
    "one shared row": lambda m: m() - m()[:1],
    "integral": lambda m: m.equation() + fw.to_tensor(KERNEL) @ m()[:, :1] ** 2,
    "cumsum": lambda m: fw.cumsum(m.equation() ** 2, 0) * m(),
    "outer": lambda m: m() @ fw.sin(m()[:5]).T,
    "a total": lambda m: (m.equation() ** 2).sum(),
    "sorted": lambda m: fw.sort(m(), axis=0),
    "softmax": lambda m: fw.nn.functional.softmax(m(), axis=0),
    "solve": lambda m: fw.linalg.solve(m().T @ m(), m().T),
    "batch norm": normalised_batch,
    "scan": trajectory,
    "PyLayer": lambda m: Cube.apply(m()),
}
CASES = ROWS_APART | COUPLED


def flat(function, model):
    return np.concatenate([x.numpy().ravel() for x in fw.tree.leaves(function(model))])


def differences(function, model):
    columns = []
    for param, start in zip(model.params, START, strict=True):
        for unit in np.eye(start.size):
            ends = []
            for step in (1e-6, -1e-6, 0):
                param.set_value(np.asarray(start + step * unit.reshape(start.shape)))
                ends.append(flat(function, model) if step else None)
            columns.append((ends[0] - ends[1]) / 2e-6)
    return np.stack(columns, 1)


def linearised(function, model, dimension=21):
    residuals = Residuals(lambda: function(model), model.params)
    subspace = Subspace(21, dimension, np.random.default_rng(0))
    return residuals, residuals.jacobian(residuals.accepted, subspace)


@pytest.mark.parametrize("name", CASES)
def test_rows_match_differences(name, monkeypatch):
    monkeypatch.setattr(jacobian, "_CALL_BYTES", 4000)  # So that calls are several, and padded.
    model = Model()
    expected = differences(CASES[name], model)
    residuals, whole = linearised(CASES[name], model)
    count = residuals.size
    np.testing.assert_allclose(residuals(residuals.accepted), flat(CASES[name], model), atol=1e-12)
    tolerance = 1e-7 * np.abs(expected).max()
    np.testing.assert_allclose(whole.rows(0, count), expected, rtol=0, atol=tolerance)
    _, within = linearised(CASES[name], model, 8)
    basis = np.stack(list(map(within.subspace.expand, np.eye(8))), 1)
    np.testing.assert_allclose(basis.T @ basis, np.eye(8), atol=1e-15)
    found = within.rows(count // 3, count)
    np.testing.assert_allclose(found, expected[count // 3 :] @ basis, rtol=0, atol=2 * tolerance)


@pytest.mark.parametrize("name", [*ROWS_APART, "mean", "one shared row", "integral", "cumsum"])
def test_no_residual_pays_for_a_network_on_every_point(name):
    """Only a value of a few elements, such as a mean, may be pulled back through all the rows."""
    model = Model()
    graph = record(lambda: CASES[name](model), model.params, {}).graph
    expanded = expand_differentiably(graph, current_options(), NO_PRECAUTIONS).graph
    pieces = Cutter(expanded, 4, 1000).pieces(expanded.outputs[: len(graph.outputs)])
    for cone in filter(lambda piece: isinstance(piece, Cone), pieces.values()):
        layers = [node for node in cone.graph.nodes if node.type == "tanh"]
        widest = max((size_of(node.outputs[0]) for node in layers), default=0)
        assert widest < 12 * 4 or size_of(cone.root.symbol) <= 2


@pytest.mark.filterwarnings("error")
def test_an_opaque_op_inside_a_large_network_is_named():
    model, x = Model(), fw.randn([30_000, 2], "float64")
    linearised(lambda m: m(x) - m(x).mean(), model)
    with pytest.warns(UserWarning, match="pylayer .*test_residual_jacobians.py"):
        linearised(lambda m: Cube.apply(x @ m.w) @ m.v, model)


def test_a_slope_that_taylor_mode_cannot_carry_goes_in_reverse():
    model = Model()
    model.v.set_value(np.zeros((4, 2)))
    _, found = linearised(Model.equation, model)
    x, hidden = POINTS, np.tanh(POINTS @ START[0] + START[1])
    slope = 1 - hidden**2
    expected = slope * START[0][1] + np.exp(START[3]) * 2 * hidden * slope * START[0][0] ** 2
    np.testing.assert_allclose(found.rows(0, len(x))[:, 12:20:2], expected, rtol=1e-12)


@pytest.mark.parametrize("relative_damping", [1.0, 1e-20])
@pytest.mark.parametrize("kept_bytes", [2**20, 1500])
@pytest.mark.parametrize(("name", "dimension"), [("nested grad", 21), ("a tree", 9), ("grid", 21)])
def test_either_form_solves_the_damped_system_whole_or_in_blocks(
    name, dimension, kept_bytes, relative_damping, monkeypatch
):
    monkeypatch.setattr(normal_equations, "_KEPT_BYTES", kept_bytes // (1 + (dimension == 9)))
    residuals, found = linearised(CASES[name], Model(), dimension)
    matrix, r = found.rows(0, residuals.size), residuals(residuals.accepted)
    pullback = residuals.pullback(residuals.accepted)
    system = normal_equations.normal_equations(found, pullback, relative_damping)
    assert system.trace == pytest.approx((matrix**2).sum())
    assert system.side == min(matrix.shape)
    assert (system._kept is None) == (kept_bytes == 1500)
    assert system.factorise(0.01)
    unknowns = system.correction(np.zeros(system.side), r)
    step = -np.linalg.solve(matrix.T @ matrix + 0.01 * np.eye(dimension), matrix.T @ r)
    np.testing.assert_allclose(system.move(unknowns), found.subspace.expand(step), atol=1e-10)
    after = r + matrix @ step
    gain = r @ r - after @ after - 0.01 * step @ step
    np.testing.assert_allclose(system.predicted_gain(unknowns, r), gain, rtol=1e-10)
    np.testing.assert_allclose(system.move(system.correction(unknowns, after)), 0, atol=1e-9)
