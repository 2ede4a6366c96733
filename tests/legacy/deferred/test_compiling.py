"""What `auto_compile` compiles, when it runs early, and when it gives up."""

import inspect
import warnings
from unittest.mock import Mock

import numpy as np
import pytest

import framework as fw
from framework.compiler import specialisation
from framework.compiler.passes.reasons import GradientReason
from framework.deferred.journal import Deferral
from framework.deferred.plans import Plan
from tests.deferred_training import Problem, runs, same_as_eager

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def compilations(monkeypatch):
    plans, compile = [], Plan.compile
    monkeypatch.setattr(Plan, "compile", lambda *args: plans.append(args[0]) or compile(*args))
    return plans


def forward_gradients(block):
    step = block.report().of(Deferral.COMPILED)[0]
    return [d for d in step.inside if d.reason is GradientReason.FORWARD]


def test_a_step_is_one_graph_in_taylor_mode(compilations):
    def train():
        problem = Problem()
        losses = [float(problem.descend(problem.loss())) for _ in range(12)]
        return losses, problem.weights()

    block = same_as_eager(train)
    assert len(compilations) == 1 and runs(block, "COMPILED")[0] >= 9 and not runs(block, "EARLY")
    lines, first = inspect.getsourcelines(Problem.residual)
    grads = [first + k for k, line in enumerate(lines) if "fw.grad" in line]
    assert [int(d.line.rpartition(":")[2]) for d in forward_gradients(block)] == grads


def test_a_read_before_backward_keeps_taylor_mode_and_is_reported():
    def train():
        problem, losses = Problem(), []
        for _ in range(40):
            loss = problem.loss()
            losses.append(loss.item())
            problem.descend(loss)
        return losses, problem.weights()

    block = same_as_eager(train)
    (early,) = block.report().of(Deferral.EARLY)
    assert early.line == f"{__file__}:{train.__code__.co_firstlineno + 4}"
    assert early.facts["runs"] >= runs(block, "COMPILED")[0] >= 20
    assert len(forward_gradients(block)) == 2 and not runs(block, "EAGER_BACKWARD")


@pytest.mark.parametrize("terms_read", [1, 3])
def test_terms_that_are_read_in_a_row_take_one_run_and_others_none(terms_read, compilations):
    def train():
        problem, seen = Problem(), []
        for _ in range(40):
            residual = problem.residual()
            terms = [(residual**power).mean() for power in (2, 4, 6)]
            seen += [term.item() for term in terms[:terms_read]]
            problem.descend(sum(terms))
        return seen, problem.weights()

    block = same_as_eager(train)
    assert 20 <= sum(runs(block, "EARLY")) <= 40 + terms_read - 1
    (reading,) = [plan for plan in compilations if not plan.trains]
    assert sum(node.signature.is_number for node in reading.nodes) == terms_read


def test_a_read_on_every_step_is_compiled_soon_after_the_step(compilations):
    problem = Problem()
    with fw.jit.auto_compile():
        for _ in range(6):
            loss = problem.loss()
            loss.item()
            problem.descend(loss)
    assert [plan.trains for plan in compilations] == [True, False]


def test_a_value_that_is_used_after_each_step_joins_its_graph():
    def train():
        problem, weights, seen = Problem(), fw.ones([64, 1], "float64"), []
        for k in range(40):
            residual = problem.residual()
            problem.descend((weights * residual**2).mean())
            if k >= 10:
                seen.append(residual.numpy())
        return seen, problem.weights()

    assert sum(runs(same_as_eager(train), "EARLY")) == 2


@pytest.mark.parametrize(
    "weight", [lambda k: 1 + k / 10, lambda k: 1 + k // 15], ids=["ramp", "stairs"]
)
def test_a_changing_number_is_an_input(weight, compilations):
    def train():
        schedule = fw.optimizer.lr.ExponentialDecay(0.01, 0.9)
        problem = Problem(rate=schedule)
        for k in range(60):
            problem.descend(problem.loss() * float(weight(k)))
            schedule.step()
        return [problem.weights()]

    assert runs(same_as_eager(train), "COMPILED")[0] >= 50 and len(compilations) <= 2


def test_an_lbfgs_closure_is_one_graph():
    def train():
        problem = Problem(fw.optimizer.LBFGS, 1.0, max_iter=12, line_search_fn="strong_wolfe")

        def closure():
            fw.seed(1)
            loss = problem.loss()
            loss.backward()
            return loss

        return [problem.optimizer.step(closure), problem.weights()]

    block = same_as_eager(train)
    assert runs(block, "COMPILED")[0] >= 9 and not runs(block, "EARLY")


def test_updates_written_by_hand_are_one_graph():
    def train():
        problem = Problem()
        for _ in range(20):
            problem.loss().backward()
            with fw.no_grad():
                for parameter in problem.net.parameters():
                    parameter.subtract_(0.01 * parameter.grad)
                    parameter.clear_grad()
        return [problem.weights()]

    (compiled,) = runs(same_as_eager(train), "COMPILED")
    assert compiled >= 15


def test_a_loop_that_reads_nothing_is_cut_into_graphs_that_repeat(compilations):
    def integrate():
        position, velocity = fw.linspace(0, 1, 20_000, "float64"), fw.zeros([20_000], "float64")
        for _ in range(3000):
            velocity = velocity - 0.001 * fw.sin(position)
            position = position + 0.001 * velocity
        return position, velocity

    assert sum(runs(same_as_eager(integrate), "COMPILED")) > 20 and len(compilations) <= 3


def test_a_block_made_anew_for_each_step_finds_its_code(compilations):
    problem = Problem()
    for _ in range(8):
        with fw.jit.auto_compile() as block:
            problem.descend(problem.loss())
    assert runs(block, "COMPILED") == [1] and len(compilations) == 1


@pytest.mark.parametrize("decorate", [fw.jit.auto_compile, lambda f: fw.jit.auto_compile()(f)])
def test_it_is_a_decorator(decorate):
    problem = Problem()
    step = decorate(lambda: problem.descend(problem.loss()))
    losses = [float(step()) for _ in range(20)]
    assert losses[-1] < losses[0] and runs(step, "COMPILED")[0] >= 17
    with pytest.raises(TypeError, match="expected a function"):
        decorate(3) if decorate is fw.jit.auto_compile else fw.jit.auto_compile("step")


def test_code_that_never_repeats_is_mostly_eager_and_never_compiled(compilations):
    def wander():
        rng, found = np.random.default_rng(0), []
        for _ in range(300):
            x = y = fw.to_tensor(rng.normal(size=rng.integers(1, 99)), stop_gradient=False)
            for kind in rng.integers(3, size=20):
                y = [fw.tanh, fw.sin, x.multiply][kind](y)
            found.append(fw.grad(y, x)[0].numpy())
        return found

    assert runs(same_as_eager(wander), "INTERPRETED")[0] < 40 and not compilations


@pytest.mark.parametrize(
    "step",
    [lambda p, k: p.loss(20 + k), lambda p, k: p.loss() + p.loss().tile([800])[k]],
    ids=["rows", "index"],
)
def test_a_step_that_keeps_changing_warns_once_and_is_never_compiled(step, compilations):
    problem = Problem()
    with pytest.warns(UserWarning, match="new shapes") as warned, fw.jit.auto_compile():
        for k in range(800):
            problem.descend(step(problem, k))
    assert len(warned) == 1 and not compilations


@pytest.mark.parametrize(
    "term",
    [
        lambda loss, k: loss ** (1 + k / 499),
        lambda loss, k: loss ** -(0.3 + k / 499) * fw.to_tensor([1.5], "float64") ** (k / 7),
        lambda loss, k: fw.nn.functional.leaky_relu(-loss, -0.1 - k / 99),
        lambda loss, k: fw.nn.functional.softplus(loss, beta=1 + k / 99),
    ],
    ids=["exponent", "two exponents", "slope", "beta"],
)
def test_a_floating_attribute_that_keeps_changing_becomes_an_input(term):
    def train():
        problem = Problem()
        losses = [problem.descend(term(problem.loss(2000), k).sum()) for k in range(150)]
        return losses, problem.weights()

    assert sum(runs(same_as_eager(train), "COMPILED")) >= 50


def test_a_large_batch_that_keeps_growing_is_compiled_without_the_passes(monkeypatch):
    def train():
        problem = Problem()
        losses = [problem.descend(problem.loss(40_000 + k) * (1 + k / 99)) for k in range(30)]
        return losses, problem.weights()

    monkeypatch.setattr(specialisation, "optimise", passes := Mock(wraps=specialisation.optimise))
    assert sum(runs(same_as_eager(train), "COMPILED")) >= 20
    assert passes.call_count <= 4  # One of them is for the eager optimizer.


def test_sizes_that_come_in_turn_are_each_compiled_once(compilations):
    problem = Problem()
    with fw.jit.auto_compile():
        for k in range(17 * 150):
            problem.descend(problem.loss(30 + k % 17))
    assert len(compilations) == len(set(compilations)) == 17


def test_a_step_longer_than_any_before_is_compiled_in_the_end():
    def train():
        problem = Problem()
        for _ in range(40):
            problem.descend(sum(problem.loss() for _ in range(18)))
        return [problem.weights()]

    (step,) = same_as_eager(train).report().of(Deferral.COMPILED)
    assert step.facts["ops"] > 320


def test_a_long_step_with_a_read_after_each_term_is_compiled_in_the_end():
    def train():
        problem, seen = Problem(), []
        for _ in range(100):
            terms = []
            for count in (3, 4, 5):
                terms.append(sum(problem.loss(8) for _ in range(count)))
                seen.append(terms[-1].item())
            problem.descend(sum(terms))
        return seen, problem.weights()

    assert len(forward_gradients(same_as_eager(train))) == 2 * 12


def test_a_hook_is_named_as_the_cause_of_an_eager_backward_pass():
    problem = Problem()
    problem.net[0].weight.register_hook(lambda gradient: gradient * 2)
    with fw.jit.auto_compile() as block:
        problem.descend(problem.loss())
    (eager,) = block.report().of(Deferral.EAGER_BACKWARD)
    assert eager.facts["cause"] == "a hook" and "a hook" in str(block)


def test_a_fault_of_the_compiler_warns_and_changes_no_result(monkeypatch):
    def train():
        problem = Problem()
        return [problem.descend(problem.loss()) for _ in range(6)]

    monkeypatch.setattr("framework.deferred.plans.CompiledGraph", None)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert not runs(same_as_eager(train), "COMPILED")
    assert [warning.category for warning in warned] == [RuntimeWarning]
