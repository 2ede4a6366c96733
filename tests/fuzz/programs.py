"""Random programs over the whole registry. A seed decides everything about one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import framework as fw
import prim
from framework.static.nn import cond, while_loop
from prim.families import Elementwise

SIZES = [0, 1, 1, 2, 2, 3, 3, 3, 4, 5, 7, 17, 53]
SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 1e-30, 60.0, -200.0]


class Step(NamedTuple):
    """`function` of earlier values. An input has an `array` instead."""

    text: str
    function: Callable | None = None
    operands: tuple[int, ...] = ()
    array: np.ndarray | None = None


class Program(NamedTuple):
    """Steps, where step `k` gives value `k`.

    The outputs are transformed, and then differentiated `order` times. In a `strict` program,
    rounding is no excuse for a result that is not finite, and a small result counts in full.
    """

    seed: int
    steps: list[Step]
    outputs: list[int]
    order: int
    transform: str | None
    strict: bool = False

    def used(self):
        """The steps that the outputs need, in order."""
        needed = set(self.outputs)
        for k in reversed(range(len(self.steps))):
            needed.update(self.steps[k].operands if k in needed else ())
        return sorted(needed)

    def inputs(self):
        return {k: self.steps[k].array for k in self.used() if self.steps[k].function is None}

    def __str__(self):
        lines = [
            f"seed {self.seed}, order {self.order}, "
            f"transform {self.transform}, outputs {self.outputs}"
        ]
        for k in self.used():
            step = self.steps[k]
            if step.function is None:
                elements = np.array2string(step.array.ravel(), threshold=12, precision=4)
                lines.append(f"  v{k} = {step.text} {elements}")
            else:
                lines.append(f"  v{k} = {step.text}({', '.join(f'v{j}' for j in step.operands)})")
        return "\n".join(lines)


class Builder:
    """Runs each step as it is added, to learn the values' types and to drop an invalid step."""

    max_elements = 4000

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.steps, self.values = [], []
        self.dtype = self.pick(["float64"] * 6 + ["float32"] * 4 + ["float16"])
        self.sizes = [self.pick(SIZES) for _ in range(3)]
        self.has_specials = self.chance(0.25)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def chance(self, probability):
        return self.rng.random() < probability

    def array(self, shape, dtype):
        if np.dtype(dtype).kind != "f":
            return self.rng.integers(-3 if np.dtype(dtype).kind == "i" else 0, 4, shape).astype(
                dtype
            )
        array = np.asarray(self.rng.uniform(self.pick([-2, -2, 0.2]), 2, shape))
        if self.has_specials:
            array = np.where(self.rng.random(shape) < 0.15, self.rng.choice(SPECIALS, shape), array)
        return array.astype(dtype)

    def input(self, array):
        layout = (
            self.pick(["plain"] * 3 + ["column-major", "reversed", "spaced"])
            if array.ndim
            else "plain"
        )
        if layout == "column-major":
            array = np.asfortranarray(array)
        elif layout != "plain":
            array = (
                array[::-1].copy()[::-1]
                if layout == "reversed"
                else np.repeat(array, 2, -1)[..., ::2]
            )
        self.steps.append(
            Step(f"{layout} {array.dtype}{list(array.shape)}", array=np.asarray(array))
        )
        self.values.append(fw.to_tensor(array))
        return len(self.steps) - 1

    def fresh(self, shape=None, dtype=None):
        shape = (
            [self.pick(self.sizes) for _ in range(self.pick([0, 1, 2, 2, 2, 3]))]
            if shape is None
            else shape
        )
        return self.input(
            self.array(
                [min(size, 7) for size in shape] if np.prod(shape) > 1000 else shape,
                dtype or self.dtype,
            )
        )

    def earlier(self, accepts=lambda value: value.dtype.kind == "f"):
        """A recent value that is acceptable, if there is one."""
        fitting = [k for k, value in enumerate(self.values) if accepts(value)]
        return fitting[-min(self.rng.geometric(0.5), len(fitting))] if fitting else self.fresh()

    def partner(self, k, dtype=None):
        """A value that broadcasts with value `k`."""
        shape, dtype = self.values[k].shape, dtype or self.values[k].dtype

        def fits(other):
            pairs = zip(shape[::-1], other.shape[::-1], strict=False)
            return other.dtype == dtype and all(a == b or 1 in (a, b) for a, b in pairs)

        if self.chance(0.6) and any(map(fits, self.values)):
            return self.earlier(fits)
        return self.fresh(
            [1 if self.chance(0.25) else n for n in shape[self.rng.integers(2) :]], dtype
        )

    def add(self, text, function, *operands):
        """The new step's number. Raises if eager code refuses it."""
        result = function(*(self.values[k] for k in operands))
        if result.size > self.max_elements:
            raise ValueError("too large")
        self.steps.append(Step(text, function, operands))
        self.values.append(result)
        return len(self.steps) - 1

    def add_op(self, op, operands, attrs):
        types = op.result_type([self.values[k].value for k in operands], attrs)
        if not all(
            isinstance(size, int)
            for known in (types if op.multiple else [types])
            for size in known.shape
        ):
            raise ValueError("its shape depends on the data")
        which = self.rng.integers(len(types)) if op.multiple else None

        def apply(*tensors):
            result = op(*tensors, **attrs)
            result = result[which] if op.multiple else result
            # A primitive with no operand gives a bare array, on the host.
            return result if tensors else fw.core.tensor.wrap(result).to(fw.get_device())

        return self.add(
            f"{op.name}{attrs or ''}{'' if which is None else [int(which)]}", apply, *operands
        )


def registered_op(b):
    """Add any op with a sample's attributes, on earlier values or on its sample moved by one."""
    op = b.pick([op for op in prim.ops().values() if op.samples])
    sample = b.pick(op.samples)
    arrays = sample.draw(b.rng, np.dtype(b.dtype))
    if isinstance(op, Elementwise) or (len(arrays) == 1 and not op.multiple and b.chance(0.6)):
        kind = "i" if b.chance(0.1) else arrays[0].dtype.kind
        first = b.earlier(lambda value: value.dtype.kind == kind)
        others = [
            b.partner(first, b.dtype if array.dtype.kind != arrays[0].dtype.kind else None)
            for array in arrays[1:]
        ]
        return b.add_op(op, [first, *others], sample.attrs)
    operands = [b.input(array) for array in arrays]
    for position, k in enumerate(operands):
        if arrays[position].dtype.kind == "f" and b.chance(0.5):
            operands[position] = b.add(
                "nudge", lambda x, by: x + 0.01 * fw.tanh(by.sum()).astype(x.dtype), k, b.earlier()
            )
    return b.add_op(op, operands, sample.attrs)


def arithmetic(b):
    name, x = (
        b.pick(["add", "subtract", "multiply", "multiply", "divide", "maximum", "remainder"]),
        b.earlier(lambda _: True),
    )
    if b.chance(0.3):
        number = b.pick([0, 1, -1, 2, 0.5, 0.0, 1.0])
        return b.add(f"{name}[{number}]", lambda x: getattr(fw, name)(x, number), x)
    dtype = (
        b.pick(["float32", "float64", "int64", "int32", "uint8", "bool"]) if b.chance(0.2) else None
    )
    return b.add(name, getattr(fw, name), x, b.partner(x, dtype))


def smooth(b):
    name = b.pick(["tanh", "sin", "sigmoid", "square", "exp"])
    return b.add(name, getattr(fw, name), b.earlier())


def product(b):
    x = b.earlier(lambda value: value.ndim and value.dtype.kind == "f")
    return b.add(
        "matmul", fw.matmul, x, b.fresh([b.values[x].shape[-1], b.pick(b.sizes)], b.values[x].dtype)
    )


def reduction(b):
    name, x, keep = (
        b.pick(["sum", "sum", "mean", "max", "min", "prod"]),
        b.earlier(lambda value: value.ndim),
        b.chance(0.5),
    )
    axes = [axis for axis in range(b.values[x].ndim) if b.chance(0.5)]
    return b.add(f"{name}[{axes}, {keep}]", lambda x: getattr(fw, name)(x, axes, keep), x)


def reshape(x, shape):
    # To `fw.reshape`, a 0 means "keep this size" where a None dimension hides that `x` is empty.
    return prim.reshape(x, shape=shape) if 0 in shape else fw.reshape(x, shape)


def movement(b):
    x = b.earlier(lambda value: value.ndim)
    shape = b.values[x].shape
    axis, perm = int(b.rng.integers(len(shape))), b.rng.permutation(len(shape)).tolist()
    index = (
        *[slice(None)] * axis,
        b.pick([0, -1, None, slice(1, None), slice(0, 1), slice(None, None, -2), [0, -1, 0]]),
    )
    return b.pick(
        [
            lambda: b.add(f"transpose{perm}", lambda x: fw.transpose(x, perm), x),
            lambda: b.add(f"reshape{perm}", lambda x: reshape(x, tuple(shape[k] for k in perm)), x),
            lambda: b.add(f"index{list(index)}", lambda x: x[index], x),
            lambda: b.add(
                f"concat[{axis}]",
                lambda *xs: fw.concat(xs, axis),
                x,
                b.earlier(lambda v: v.shape == shape),
            ),
        ]
    )()


def selection(b):
    x, dtype = b.earlier(), b.pick(["float32", "float64", "bool"])
    if b.chance(0.3):
        return b.add(f"cast[{dtype}]", lambda x: x.astype(dtype), x)
    return b.add(
        "where_positive", lambda c, x, y: fw.where(c > 0.1, x, y), b.partner(x), x, b.partner(x)
    )


def control_flow(b):
    def branch(x, c):
        return cond(c.sum() > 0.1, lambda: fw.sin(x) * c.mean(), lambda: x * x)

    def scan(x, c):
        return fw.func.scan(
            lambda h, row: (fw.tanh(h * row + c.sum()), h * row), x.sum(0), x[:3], reverse=reverse
        )[part]

    def loop(x, c):
        step = lambda k, v: (k + 1, fw.sin(v) * c.mean())  # noqa: E731
        return while_loop(lambda k, v: (k < 2) | (v.sum() > 0.5), step, [0, x], max_iterations=3)[1]

    reverse, part, x = b.chance(0.5), b.pick([0, 1]), b.earlier()
    function, c = (
        b.pick([branch, scan, loop]),
        b.earlier(lambda value: value.dtype == b.values[x].dtype),
    )
    return b.add(function.__name__, function, x, c)


MOVES = (
    [registered_op] * 8
    + [arithmetic] * 3
    + [smooth, product, reduction, movement] * 2
    + [selection, control_flow]
)


def generate(seed):
    """The program of that seed."""
    b = Builder(seed)
    made, length = [], b.rng.integers(1, 9)
    while len(made) < length:
        try:
            made.append(b.pick(MOVES)(b))
        except (ValueError, TypeError, IndexError, OverflowError):
            continue
    outputs = sorted({made[-1], b.pick(made), b.pick(made)})
    transform = b.pick([None] * 6 + ["vmap", "jvp", "jet", "laplacian"])
    return Program(
        seed, b.steps, outputs, b.pick([0, 1] if transform else [0, 0, 1, 1, 2, 3]), transform
    )
