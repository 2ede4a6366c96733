"""The ways to run a fuzzed program. Each gives a list of arrays for each derivative order."""

import math
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import patch

import numpy as np

import framework as fw
from framework.compiler import compiler_options
from framework.compiler.passes import contractions, factoring
from framework.core.placement import on_place
from framework.core.places import default_place
from framework.core.tensor import wrap
from prim.dims import substitute
from prim.dtypes import real_dtype
from prim.families.elementwise import INEXACT
from prim.layout import reshaped
from tests.deferring import always_deferring

_MAPPED = ("vmap", "chunks", "per_point", "probes", "lines")


def _floating(tensors):
    return [x for x in tensors if x.dtype.kind in INEXACT]


def as_function(program, disturb=lambda value: value, sizes=None):
    """A function of the program's inputs.

    `disturb` may change each value, anew for each use. `sizes` says what each None dimension will
    be fed.
    """

    def weights(tensor, salt=None):
        """Draw fixed weights. With ones, a derivative of softmax would compare 0 with 0."""
        shape = substitute(tuple(tensor.value.shape), sizes or {})
        drawn = np.random.default_rng(math.prod(shape) if salt is None else salt).uniform(
            0.5, 1.5, shape
        )
        return wrap(reshaped(fw.to_tensor(drawn, tensor.dtype).value, tensor.value.shape))

    def body(*inputs):
        values = dict(zip(program.inputs(), inputs, strict=True))
        for k in program.used():
            if (step := program.steps[k]).function is not None:
                values[k] = step.function(*(disturb(values[j]) for j in step.operands))
        return [disturb(values[k]) for k in program.outputs]

    def transformed(*inputs):
        varied = next((k for k, x in enumerate(inputs) if x.dtype.kind in INEXACT), None)
        if program.transform is None or varied is None:
            return [body(*inputs)]
        x = inputs[varied]
        real = real_dtype(x.dtype)

        def of_one(x):
            return body(*inputs[:varied], x, *inputs[varied + 1 :])

        if program.transform == "vmap":
            return [fw.func.vmap(of_one)(fw.stack([x, x * 0.9]))]
        if program.transform == "jvp":
            return list(fw.func.jvp(lambda x: _floating(of_one(x)), [x], [weights(x, 0)]))
        if program.transform == "chunks":
            return [fw.func.vmap(of_one, chunk_size=2)(fw.stack([x, x * 0.9, x * 1.1]))]
        if program.transform == "checkpoint":
            return [fw.func.checkpoint(of_one)(x)]
        if program.transform == "linearize":
            values, push = fw.func.linearize(lambda x: _floating(of_one(x)), x)
            return [values, push(weights(x, 0))]

        def in_plane(p):
            return _floating(of_one(x + p[0] * weights(x, 0) + p[1] * weights(x, 1)))

        def total(p):
            return sum(((y * weights(y)).sum().astype(real) for y in in_plane(p)), 0 * p.sum())

        origin = fw.zeros([2], real)
        if program.transform == "laplacian":
            return [body(*inputs), fw.func.laplacian(in_plane)(origin)]
        if program.transform == "per_point":
            trace = fw.func.vmap(lambda p: fw.trace(fw.func.hessian(total)(p)))
            return [body(*inputs), [trace(fw.stack([origin, origin + 0.01]))]]
        if program.transform in ("probes", "lines"):
            curvature = _by_gradient if program.transform == "probes" else _by_line
            directions = fw.to_tensor([[1, 0], [0.5, -1], [0.25, 1]], real)

            def estimate(p):
                return fw.func.vmap(lambda v: curvature(total, p, v))(directions).mean()

            return [body(*inputs), [fw.func.vmap(estimate)(fw.stack([origin, origin + 0.01]))]]
        if program.transform in ("grad", "hessian", "jacrev"):
            inner = fw.func.grad(total) if program.transform == "jacrev" else total
            return [body(*inputs), [getattr(fw.func, program.transform)(inner)(origin)]]
        values, series = fw.func.jet(
            lambda x: _floating(of_one(x)), [x], [[weights(x, 0), weights(x, 1)]]
        )
        return [values, [term for terms in series for term in terms]]

    def differentiated(*inputs):
        variables = _floating(inputs)
        for x in variables:
            x.stop_gradient = False
        levels = transformed(*inputs)
        for _ in range(program.order):
            ys = [y for y in _floating(levels[-1]) if not y.stop_gradient]
            if not ys:
                levels.append([fw.zeros_like(x) for x in variables])
                continue
            found = fw.grad(
                ys, variables, [weights(y) for y in ys], create_graph=True, allow_unused=True
            )
            levels.append(
                [
                    fw.zeros_like(x) if g is None else g
                    for x, g in zip(variables, found, strict=True)
                ]
            )
        return levels

    return differentiated


def _by_gradient(f, p, v):
    return (fw.func.hvp(f, (p,), (v,)) * v).sum()


def _by_line(f, p, v):
    return fw.func.jvp(lambda p: fw.func.jvp(f, (p,), (v,))[1], (p,), (v,))[1]


def _on_tensors(function, program):
    # `wrap` keeps each array's strides, which `to_tensor` would not.
    inputs = [wrap(on_place(x, default_place())) for x in program.inputs().values()]
    return fw.tree.map(lambda y: y.numpy(), function(*inputs))


def eager(program, *disturb):
    return _on_tensors(as_function(program, *disturb), program)


@contextmanager
def _regrouping(always):
    """Have products regrouped however small they are."""
    with ExitStack() as stack:
        if always:
            stack.enter_context(patch.object(contractions, "_LEAST_SAVING", 1))
            stack.enter_context(patch.object(factoring, "_LEAST_WORK", 1))
        yield


def compiled(program):
    with compiler_options(verify=True), _regrouping(program.seed % 4 == 1):
        return _on_tensors(fw.jit.to_static(as_function(program), full_graph=True), program)


def deferred(program):
    """Run inside `auto_compile`, with reads, writes and exceptions between the ops.

    One program in three is compiled.
    """
    rng = np.random.default_rng(program.seed)

    def interfere(value):
        event = rng.integers(16)
        if event == 0 and program.transform not in _MAPPED:
            repr(value)
        elif event == 1:
            with suppress(ValueError):
                value.reshape([value.size + 1])
        elif event == 2 and program.transform is None:
            with suppress(IndexError):
                value.flatten()[fw.to_tensor([value.size])]
        elif event == 3:
            # What was computed from a tensor must not see a later write to it.
            copy = value.clone()
            value = copy.clone()
            copy.zero_()
        return value

    with compiler_options(verify=True), always_deferring(compiles=program.seed % 3 == 0):
        return _on_tensors(as_function(program, interfere), program)


def _as_program(program, unknown_share, compile):
    feed, rng = (
        {f"v{k}": array for k, array in program.inputs().items()},
        np.random.default_rng(program.seed),
    )
    with fw.static.program_guard(built := fw.static.Program()):
        inputs, sizes = [], {}
        for name, array in feed.items():
            declared = [None if rng.random() < unknown_share else size for size in array.shape]
            inputs.append(fw.static.data(name, declared, array.dtype))
            pairs = zip(inputs[-1].value.shape, array.shape, strict=True)
            sizes |= {dim.variable: size for dim, size in pairs if not isinstance(dim, int)}
        results = as_function(program, sizes=sizes)(*inputs)
    leaves, structure = fw.tree.flatten(results)
    return fw.tree.unflatten(
        structure, fw.static.Executor(compile=compile).run(built, feed, leaves)
    )


def interpreted(program):
    return _as_program(program, 0, compile=False)


def dynamic(program):
    """Run with about half of the inputs' dimensions as None. One program in three is compiled."""
    with compiler_options(verify=True):
        return _as_program(program, 0.5, compile=program.seed % 3 == 0)
