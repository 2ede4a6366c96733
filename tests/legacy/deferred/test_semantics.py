"""Programs inside `auto_compile` against the same programs outside it."""

import copy
import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import framework as fw
import prim
from framework.core.lazy import DEFERRER, Lazy
from framework.core.levels import innermost
from tests.deferred_training import Problem, runs, same_as_eager
from tests.deferring import always_deferring
from tests.fuzz.scripts import check_script
from tests.interrupts import interrupt_at

pytestmark = pytest.mark.filterwarnings("error")
SETTINGS = {"scale": 1.0}

scaled_sine = prim.register_primitive(
    "scaled_sine",
    numpy=lambda x: np.sin(SETTINGS["scale"] * x),
    derivative=lambda x, _out: SETTINGS["scale"] * prim.cos(SETTINGS["scale"] * x),
)
row_sums = prim.register_primitive(
    "row_sums_in_numpy",
    numpy=lambda x: x.sum(1),
    infer=lambda x: prim.Type(x.shape[:1], x.dtype),
    vjp=lambda cotangent, _out, x: np.ones(x.shape) * cotangent[:, None].copy(),
)


@prim.composite
def scaled_square(x):
    return SETTINGS["scale"] * x * x


def leaf(*values):
    return fw.to_tensor(np.array(values, "float64"), stop_gradient=False)


def is_pending(tensor):
    value = innermost(tensor.value)
    return type(value) is Lazy and value.is_pending


# The last four met a zero exponent, `no_grad_vars` behind a gradient, and a gradient through a
# composite that an earlier pass had made eager and released.
@pytest.mark.parametrize("seed", [*range(120), 1940, 1978, 3539, 60479])
def test_a_random_script(seed):
    assert check_script(seed) is None


def test_the_random_scripts_notice_a_stale_constant(monkeypatch):
    monkeypatch.setattr("framework.deferred.plans.Plan.begin", stale_begin)
    assert any(check_script(seed) for seed in range(0, 400, 4))


def stale_begin(plan, batch):
    plan.runs += 1
    return plan._constants


def test_tensors_stay_valid_after_the_block_and_in_other_threads():
    x = leaf(0.5, 1.0)
    with fw.jit.auto_compile():
        y = fw.sin(x) * x
        (slope,) = fw.grad(y, x, create_graph=True)
    assert is_pending(y) and is_pending(slope)
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_allclose(pool.submit(y.numpy).result(), np.sin([0.5, 1]) * [0.5, 1])
    (slope * 2).sum().backward()
    np.testing.assert_allclose(x.grad, 4 * np.cos([0.5, 1]) - 2 * np.sin([0.5, 1]) * [0.5, 1])


def test_a_pending_tensor_can_be_printed_saved_copied_traced_and_fed(tmp_path):
    def use():
        x = leaf(0.5, 1.0)
        fw.save({"y": x * 2}, tmp_path / "y")
        with fw.static.program_guard(program := fw.static.Program()):
            fed = fw.static.data("x", [2], "float64") + 1
        captured = (x * 7).detach()
        return [
            [ord(letter) for letter in f"{x * 3} {(x * x).sum():.3f}"],
            fw.load(tmp_path / "y")["y"],
            copy.deepcopy(x * 4),
            np.from_dlpack(x * 5),
            fw.jit.to_static(lambda y: y * captured, full_graph=True)(x * 6),
            fw.static.Executor().run(program, {"x": x * 8}, [fed])[0],
        ]

    same_as_eager(use)


def test_the_mode_belongs_to_one_thread_and_ends_with_its_block():
    x = leaf(1.0)
    with pytest.raises(KeyError), fw.jit.auto_compile():
        seen = []
        (thread := threading.Thread(target=lambda: seen.append(x * 2))).start()
        thread.join()
        with fw.jit.auto_compile():
            pass
        assert is_pending(x * 2) and not is_pending(seen[0])
        raise KeyError
    assert DEFERRER.get() is None and not is_pending(x * 2)


def test_threads_share_a_block_and_a_plan_but_not_its_constants():
    block = fw.jit.auto_compile()
    points = np.linspace(0, 1, 100_000)

    def work(number):
        x = fw.to_tensor(points, stop_gradient=False)
        with block:
            for _ in range(60):
                (slope,) = fw.grad(fw.sin(x * number) * x, x)
                expected = np.sin(points * number) + number * points * np.cos(points * number)
                np.testing.assert_allclose(slope.numpy(), expected, atol=1e-12)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1.0, 2.0, 3.0, 4.0]))
    assert runs(block, "COMPILED")


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda y: y + fw.ones([3], "float64"), ValueError),
        (lambda y: y[fw.to_tensor([2])], IndexError),
        (lambda y: y[(y * 9).astype("int64")], IndexError),
        (lambda y: fw.linalg.cholesky(-fw.diag(y)), np.linalg.LinAlgError),
        (lambda y: fw.nn.functional.cross_entropy(y[None], fw.to_tensor([5])), IndexError),
        (lambda y: fw.multinomial(-y), ValueError),
    ],
)
def test_an_error_is_raised_at_its_op_with_eager_s_message(mistake, error):
    messages = []
    for block in (fw.no_grad, fw.enable_grad, always_deferring):
        with block(), pytest.raises(error) as raised:
            mistake(leaf(1.0, 2.0) * 2)
        messages.append(str(raised.value))
    assert len(set(messages)) == 1


def test_a_second_backward_is_refused():
    with always_deferring():
        loss = fw.sin(leaf(1.0)).sum()
        loss.backward()
        with pytest.raises(RuntimeError, match="already run"):
            loss.backward()


def test_a_gradient_outlives_the_backward_pass_that_used_its_path_up():
    def program():
        x, w = leaf(1.0, 2.0), leaf(3.0, 4.0)
        y = x * w
        (slope,) = fw.grad(y, x, create_graph=True)
        y.sum().backward()
        w.register_hook(lambda gradient: gradient * 2)
        (slope * slope).sum().backward()
        return [w.grad]

    same_as_eager(program)


def test_a_weight_that_changes_between_two_uses_gets_both_gradients():
    def program():
        w = leaf(1.0, 2.0)
        first = fw.sin(w)
        w.set_value(w * 3)
        (first * fw.sin(w)).sum().backward()
        return [w.grad]

    same_as_eager(program)


@pytest.mark.parametrize("op", [scaled_sine, scaled_square])
def test_a_user_s_op_may_read_python_state(op, monkeypatch):
    def program():
        x, found = leaf(0.5, 1.0), []
        for scale in (1.0, 1.0, 1.0, 2.0, 3.0):
            monkeypatch.setitem(SETTINGS, "scale", scale)
            y = op(x * 2) * x
            found += [y, fw.grad(y, x)[0]]
        return [tensor.numpy() for tensor in found]

    expected = program()
    with always_deferring():
        np.testing.assert_allclose(program(), expected)


def test_a_rule_written_in_numpy_works_under_a_transform():
    def program():
        w = leaf(1.0, 2.0)
        return [
            fw.func.grad(lambda x: (row_sums(x) * fw.exp(w.detach())).sum())(
                fw.ones([2, 3], "float64")
            )
        ]

    same_as_eager(program)


def test_dropout_and_batch_norm_keep_their_draws_and_their_statistics():
    def train():
        fw.seed(0)
        nn = fw.nn
        net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8), nn.Dropout(0.2), nn.Linear(8, 3))
        net.to(dtype="float64")
        optimizer = fw.optimizer.Momentum(0.1, parameters=net.parameters())
        for _ in range(30):
            logits = net(fw.randn([600, 4], "float64"))
            nn.functional.cross_entropy(logits, fw.randint(0, 3, [600])).backward()
            optimizer.step()
            optimizer.clear_grad()
        return [*net.state_dict().values(), fw.rand([3])]

    block = same_as_eager(train)
    assert runs(block, "COMPILED")[0] > 20 and not runs(block, "EARLY")


def test_detect_anomaly_still_finds_the_op():
    found = pytest.raises(FloatingPointError, match="log")
    with fw.jit.auto_compile(), fw.autograd.detect_anomaly(), found:
        fw.log(leaf(-1.0))


def test_an_interrupt_at_any_line_leaves_a_whole_step():
    problem, reference = Problem(fw.optimizer.SGD), Problem(fw.optimizer.SGD)

    def step(problem):
        fw.seed(0)
        problem.optimizer.clear_grad()
        problem.loss().backward()
        problem.optimizer.step()

    point, is_interrupted = 0, True
    while is_interrupted:
        point += 7
        before = problem.weights()
        with always_deferring():
            is_interrupted = interrupt_at(point, ["/deferred/"], lambda: step(problem))
        if not np.array_equal(problem.weights(), before):
            step(reference)
        np.testing.assert_allclose(problem.weights(), reference.weights(), rtol=1e-9)
    assert point > 500


@pytest.mark.parametrize("logs", [False, True])
def test_memory_is_flat_without_the_collector(logs):
    problem, used = Problem(), []
    average = fw.zeros([64, 1], "float64")

    def train(steps):
        nonlocal average
        for _ in range(steps):
            residual = problem.residual()
            if logs:  # Never read, so it must not hold every step that it depends on.
                average = 0.9 * average + residual.detach()
            problem.descend((residual**2).mean())

    gc.disable()
    try:
        with fw.jit.auto_compile():
            train(2100)  # Python's lists of spare tuples, which keep 2,000 each, fill up first.
            tracemalloc.start()
            for _ in range(3):
                train(200)
                used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert used[2] - used[1] < 10_000
