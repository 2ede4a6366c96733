"""Random programs for what runs natively under a condition, and for the transforms that wait."""

import numpy as np

import framework as fw
import prim
from framework.static.nn import cond, while_loop
from tests.fuzz.programs import Builder, Program, arithmetic, movement, product, reduction, smooth

TRANSFORMS = ["grad", "hessian", "jacrev", "per_point", "linearize", "chunks", "checkpoint"]
TRANSFORMS += ["probes", "lines"]


def _table(b):
    """An earlier value with rows to look up, or a fresh one whose rows fill vectors."""
    if b.chance(0.4):
        return b.fresh([b.pick([1, 3, 7]), b.pick([8, 19, 32])])
    return b.earlier(lambda value: value.ndim and value.size and value.dtype.kind == "f")


def _indices(b, sizes):
    shape = [b.pick([1, 2, 9, 40]) for _ in range(b.pick([0, 1, 1, 2]))]
    dtype = b.pick(["int64", "int32"])
    return [b.input(b.rng.integers(-size, size, shape).astype(dtype)) for size in sizes]


def look_up(b):
    x = _table(b)
    indices = _indices(b, b.values[x].shape[: b.pick([1, 1, 2])])
    return b.add("gather", prim.gather, x, *indices)


def message_passing(b):
    x = _table(b)
    shape = tuple(b.values[x].shape)
    edges = b.pick([1, 5, 70])
    ends = [b.input(b.rng.integers(-shape[0], shape[0], edges)) for _ in range(2)]

    def messages(x, i, j):
        return prim.scatter_add(fw.sin(x[j]) * x[i], i, shape=shape)

    return b.add("message_passing", messages, x, *ends)


def small_matrices(b):
    size = b.pick([1, 2, 3, 3, 5])
    batch = b.pick([[], [2], [37], [3, 11]])
    a = b.fresh([*batch, size, size])
    shift = 8 * np.eye(size)[b.rng.permutation(size)]
    a = b.add("conditioned", lambda a: a + fw.to_tensor(shift, a.dtype), a)
    name = b.pick(["solve", "det", "slogdet", "qr"])
    if name == "qr":
        # The largest element of each column leads it, so that no sign is decided by rounding.
        turn = np.argsort(shift.argmax(1))
        return b.add(name, lambda a: fw.stack(prim.qr(a[..., turn, :])), a)
    if name == "solve":
        return b.add(name, prim.solve, a, b.fresh([*batch[b.pick([0, 1]) :], size, b.pick([1, 4])]))
    return b.add(name, prim.det if name == "det" else lambda a: fw.stack(prim.slogdet(a)), a)


def shared_products(b):
    def repeated_rows(x, h, i, w):
        return fw.concat([x, h[i], fw.broadcast_to(h.mean(0), x.shape)], 1) @ w

    def chain(x, h, i, w):
        return (x @ h.T + 1) @ h[:, :1]

    def factored(x, h, i, w):
        return x @ w[:width] - 2 * (fw.sin(x) @ w[:width]) + x @ w[-width:]

    width = b.pick([2, 5])
    x, h = b.fresh([b.pick([9, 40]), width]), b.fresh([3, width])
    i = b.input(b.rng.integers(-3, 2, b.values[x].shape[0]))
    function = b.pick([repeated_rows, chain, factored])
    return b.add(function.__name__, function, x, h, i, b.fresh([3 * width, b.pick([1, 4])]))


def selected_sum(b):
    x = b.earlier(lambda value: value.ndim and value.dtype.kind == "f")
    mask = b.input(b.rng.random(b.values[x].shape[: b.pick([1, 2])]) < 0.6)
    return b.add("selected_sum", lambda x, mask: fw.exp(x[mask]).sum(0), x, mask)


def loops(b):
    def by_index(x, order):
        return fw.func.scan(lambda h, k: (fw.tanh(h + x[k]), h * h), x[0], order, reverse=reverse)

    def with_gradient(x, order):
        def step(h, _):
            return h - 0.1 * fw.func.grad(lambda h: fw.cos(h * x).sum())(h), h

        return fw.func.scan(step, x, None, length=3, reverse=reverse)

    def noisy(x, order):
        def step(carry, _):
            h, key = carry
            normal, uniform = (
                draw(key + k, shape=tuple(h.value.shape), dtype=h.dtype)
                for k, draw in enumerate([prim.random_normal, prim.random_uniform])
            )
            return (fw.sin(h) * normal + uniform, key + 2), h

        key = fw.stack([order[0], order.sum()])
        (h, _), path = fw.func.scan(step, (x, key), None, length=3, reverse=reverse)
        return h, path

    def nested(x, order):
        def step(h, k):
            inner = lambda j, h: (j + 1, cond(j > 0, lambda: fw.sin(h), lambda: h * x[k]))  # noqa: E731
            return while_loop(lambda j, h: j < k, inner, [0, h], max_iterations=2)[1], h

        return fw.func.scan(step, x[0], order, reverse=reverse)

    reverse = b.chance(0.5)
    part = b.pick([0, 1])
    function = b.pick([by_index, with_gradient, noisy, nested])
    x = _table(b)
    order = b.input(b.rng.integers(0, b.values[x].shape[0], b.pick([1, 4])))
    return b.add(function.__name__, lambda *xs: function(*xs)[part], x, order)


MOVES = [look_up, message_passing, small_matrices, shared_products, selected_sum, loops]
MOVES += [arithmetic, smooth, smooth, product, reduction, movement]


def generate_native_case(seed):
    """The program of that seed."""
    b = Builder(seed)
    made = []
    length = b.rng.integers(1, 5)
    while len(made) < length:
        try:
            made.append(b.pick(MOVES)(b))
        except (ValueError, TypeError, IndexError, OverflowError):
            continue
    # No size may depend on the data under `vmap`.
    selects = any(step.text == "selected_sum" for step in b.steps)
    transform = None if selects or b.chance(0.4) else b.pick(TRANSFORMS)
    order = b.pick([0, 1] if transform else [0, 1, 1, 2])
    return Program(seed, b.steps, sorted({made[-1], b.pick(made)}), order, transform)
