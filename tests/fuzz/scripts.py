"""Random training scripts: a loop over statements that read, write, differentiate and raise.

Each is run eagerly and inside `auto_compile`. All that it prints or catches must be the same.
"""

import pickle
from contextlib import ExitStack, nullcontext

import numpy as np

import framework as fw
import prim
from tests.deferring import always_deferring
from tests.places import in_place

ROWS, WIDTH = 5, 3
USED_UP = "already run"


class Cube(fw.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 9

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensor()[0] ** 2 / 3


class State:
    """What a script works on. Each of the `values` has a row for each point, and WIDTH columns."""

    def __init__(self, seed):
        fw.seed(seed)
        self.rng = np.random.default_rng(seed)
        self.log, self.blocks, self.iteration = [], ExitStack(), 0
        self.weights = [self.leaf(WIDTH, WIDTH) for _ in range(2)] + [self.leaf(WIDTH)]
        self.schedule = fw.optimizer.lr.ExponentialDecay(0.01, 0.9)
        kind = fw.optimizer.Momentum if seed % 2 else fw.optimizer.SGD
        self.optimizer = kind(self.schedule, parameters=self.weights)
        self.x = self.leaf(ROWS, WIDTH)
        self.values = [self.x] * 4
        self.kept = []

    def leaf(self, *shape):
        return fw.to_tensor(self.rng.uniform(-1, 1, shape), stop_gradient=False)

    def show(self, tensor):
        self.log.append(None if tensor is None else tensor.numpy())


def dense(s, a, b, k):
    weight, bias = s.weights[k % 2], s.weights[2]
    return fw.tanh(fw.nn.functional.linear(a, weight, bias) if k % 4 < 2 else a @ weight + bias)


def arithmetic(s, a, b, k):
    return [a * b, a + b, a - a.mean(0), fw.sin(a) * 2, fw.exp(-a * a), fw.sign(a) * b][k % 6]


def linear(s, a, b, k):
    product = a @ s.weights[k % 2]
    return product if k % 3 else fw.stack([b, product], 1)[:, 1]


def composite(s, a, b, k):
    f = fw.nn.functional
    return [f.softmax, f.silu, f.relu, f.gelu, lambda a: f.layer_norm(a + b, [WIDTH])][k % 5](a)


def changing_number(s, a, b, k):
    return a * [1.0, s.iteration / 4, s.iteration // 3, (-1) ** s.iteration][k % 4]


def changing_exponent(s, a, b, k):
    return fw.tanh(a) ** (s.iteration % 3)


def refilled_array(s, a, b, k):
    array = s.rng.uniform(-1, 1, WIDTH)
    result = a * array
    array[:] = np.nan
    return result


def draw(s, a, b, k):
    return fw.nn.functional.dropout(a, 0.3) if k % 2 else a + fw.randn(a.shape, "float64") / 4


def look_up(s, a, b, k):
    columns = [2, 0, [0, 1, WIDTH][s.iteration % 3] if k % 3 == 0 else 1]
    return a[:, columns] if k % 2 else a[:, fw.argsort(b[0] + fw.arange(WIDTH) * 9)]


def factorise(s, a, b, k):
    matrix = a.T @ a + fw.eye(WIDTH, dtype="float64") * (1 if k % 3 else -1e3)
    return b @ fw.linalg.cholesky(matrix) / 3


def python_layer(s, a, b, k):
    return Cube.apply(a)


def transform(s, a, b, k):
    def row(x):
        return fw.tanh(x @ s.weights[0])

    if k % 2:
        return fw.func.vmap(fw.func.grad(lambda x: row(x).sum()))(a)
    return fw.func.jvp(row, (a,), (b,))[1]


_compiled = fw.jit.to_static(lambda a, b: fw.sin(a) * b)


def compiled_call(s, a, b, k):
    return _compiled(a, b)


def cut(s, a, b, k):
    if k % 2:
        return a.detach()
    with fw.no_grad():
        return a * b


def new_points(s, a, b, k):
    s.x = a.detach() * 1 if k % 2 else s.leaf(ROWS, WIDTH)
    s.x.stop_gradient = False
    return s.x


def derivative(s, a, b, k):
    target = b if k % 4 == 0 else s.x
    seed = [None, None, fw.ones_like(a), b][k // 4 % 4]
    blocked = [b] if k % 11 == 0 else None
    (found,) = fw.grad(
        a, target, seed, create_graph=k % 7 > 0, allow_unused=True, no_grad_vars=blocked
    )
    return a if found is None else found


def branch(s, a, b, k):
    return a if a.sum() > 0.123 else b * 0.5


def write_part(s, a, b, k):
    result = a.clone()
    result[k % ROWS] = b[0] * 2
    return result.add_(b) if k % 2 else result


def hook(s, a, b, k):
    def double(gradient):
        s.show(gradient)
        return gradient * 2

    (tensor := a * 1).register_hook(double)
    return tensor


def late_hook(s, a, b, k):
    if not a.is_leaf:
        a.register_hook(lambda gradient: gradient + 0.1)


def backward(s, a, b, k):
    loss = (a * a).mean() + b.mean()
    if k % 3 == 0:
        s.show(loss)
    if k % 5 == 0 and not a.stop_gradient:
        a.retain_grads()
    loss.backward(retain_graph=k % 4 > 0)
    s.kept.append(loss)


def step(s, a, b, k):
    s.optimizer.step()
    s.schedule.step()
    if k % 4:
        s.optimizer.clear_grad()


def write_weight(s, a, b, k):
    weight = s.weights[k % 3]
    if k % 2:
        weight.set_value(weight.numpy() * 0.9)
    elif weight.grad is not None:
        with fw.no_grad():
            weight.subtract_(0.01 * weight.grad)


def read(s, a, b, k):
    s.show([a, a.grad, s.weights[k % 3].grad, pickle.loads(pickle.dumps(a))][k % 4])
    s.log.append(a.stop_gradient)


def keep(s, a, b, k):
    s.kept.append([a, a.detach(), a.grad][k % 3])


def mistake(s, a, b, k):
    if k % 2:
        raise KeyboardInterrupt
    return prim.matmul(a, b)


def leave_the_block(s, a, b, k):
    s.blocks.close()


STATEMENTS = (
    [dense, derivative] * 6
    + [arithmetic, backward] * 4
    + [linear, composite, changing_number, read, step, keep, cut] * 2
    + [changing_exponent, refilled_array, draw, look_up, factorise, python_layer, transform]
    + [compiled_call, new_points, branch, write_part, hook, late_hook, write_weight, mistake]
    + [leave_the_block]
)


def generate_script(seed):
    """List the statements of a loop's body, each with its operands, its result and a choice."""
    rng = np.random.default_rng(seed)
    body, latest = [], 0
    for _ in range(rng.integers(3, 14)):
        a, b, result = rng.integers(4, size=3).tolist()
        statement = STATEMENTS[rng.integers(len(STATEMENTS))]
        body.append((statement, latest if rng.random() < 0.7 else a, b, result, rng.integers(999)))
        latest = result
    ending = [(backward, latest, 0, 0, rng.integers(999)), (step, 0, 0, 0, 1)]
    return body + ending * (rng.random() < 0.7)


def run_script(seed, block=nullcontext, iterations=4):
    """Return all that the script showed and caught, and at the end what it kept."""
    s = State(seed)
    body = generate_script(seed)
    for s.iteration in range(iterations):
        s.values = [s.x, s.x, s.x, s.values[3].detach() if seed % 3 == 0 else s.x]
        with s.blocks:
            s.blocks.enter_context(block())
            for line, (statement, a, b, result, choice) in enumerate(body):
                try:
                    value = statement(s, s.values[a], s.values[b], int(choice))
                except (ValueError, IndexError, RuntimeError, KeyboardInterrupt) as error:
                    kind = USED_UP if USED_UP in str(error) else type(error).__name__
                    s.log.append((kind, s.iteration, line))
                    continue
                if value is not None:
                    s.values[result] = value
    for tensor in (*s.kept, *s.values, *s.weights, s.x.grad, fw.rand([2])):
        s.show(tensor)
    return s.log


def check_script(seed, place="cpu"):
    """Describe the first difference between the two runs, or return None. One in four compiles."""
    expected = run_script(seed)
    with in_place(place):
        found = run_script(seed, lambda: always_deferring(compiles=seed % 4 == 0, from_run=2))
    for k, (want, got) in enumerate(zip(expected, found, strict=False)):
        if isinstance(want, np.ndarray) and isinstance(got, np.ndarray):
            if not (np.abs(want) < 1e6).all():
                return None  # It has diverged, and rounding decides what follows.
            is_same = np.allclose(got, want, rtol=0, atol=1e-7 * max(1, np.abs(want).max()))
        else:
            is_same = type(want) is type(got) and want == got
        if type(want) is tuple and want[0] is USED_UP and not is_same:
            return None  # A deferred pass may keep a part of the tape that an eager one uses up.
        if not is_same:
            lines = [
                f"  v{r} = {f.__name__}(v{a}, v{b}, {c})" for f, a, b, r, c in generate_script(seed)
            ]
            return "\n".join([f"script {seed}: entry {k} is {got}, not {want}", *lines])
    return None if len(found) == len(expected) else f"script {seed} showed more or less"
