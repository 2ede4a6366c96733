"""Random programs at the edge of a domain or of the floats' range.

They are built so that no order of a sum and no last digit of a function can take them over the
edge. So they are `strict`: whatever is finite in eager mode must be finite in every engine.
"""

import numpy as np

import framework as fw
from tests.fuzz.programs import Builder, Program

# Only a loop that runs long enough is optimised.
ROWS = [5, 53, 700, 3900]

# These round alike in NumPy and in generated code, so either may compute one of two equal terms.
EXACT = {
    "x * y": lambda x, y: x * y,
    "x ** 2": lambda x, y: x**2,
    "x / y": lambda x, y: x / y,
    "x / 3": lambda x, y: x / 3,
    "x * y + x": lambda x, y: x * y + x,
    "1 - x * y": lambda x, y: 1 - x * y,
    "-x * 0.1": lambda x, y: -x * 0.1,
    "sqrt(|x|) * y": lambda x, y: fw.sqrt(fw.abs(x)) * y,
}
APPROXIMATE = {
    "x ** 3": lambda x, y: x**3,
    "x ** -2": lambda x, y: x**-2,
    "cos(x) * y": lambda x, y: fw.cos(x) * y,
    "tanh(x)": lambda x, y: fw.tanh(x),
    "exp(-|x|)": lambda x, y: fw.exp(-fw.abs(x)),
    "log(|x|)": lambda x, y: fw.log(fw.abs(x)),
}
# Finite at 0, and not just beside it.
AT_ZERO = {
    "sqrt(d)": fw.sqrt,
    "(-d) ** 1.5": lambda d: (-d) ** 1.5,
    "acos(1 + d)": lambda d: fw.acos(1 + d),
    "log(1 + sign(d))": lambda d: fw.log(1 + fw.sign(d)),
    "1 / (1 + floor(d))": lambda d: 1 / (1 + fw.floor(d)),
    "1 / (d == 0)": lambda d: 1 / (d == 0).astype(d.dtype),
    "sqrt(sum(d))": lambda d: fw.sqrt(d.sum(0)),
    "sqrt(d @ ones)": lambda d: fw.sqrt(d @ fw.ones([d.shape[1], 2], d.dtype)),
}
# The range of the second is the domain of the first.
BOUNDED = {
    "acos(cos(x))": (fw.acos, fw.cos),
    "asin(sin(x))": (fw.asin, fw.sin),
    "asin(erf(x))": (fw.asin, fw.erf),
    "acosh(cosh(x))": (fw.acosh, fw.cosh),
    "atanh(tanh(x))": (fw.atanh, fw.tanh),
    "log1p(expm1(x))": (fw.log1p, fw.expm1),
    "log(1 - sigmoid(x))": (lambda y: fw.log(1 - y), fw.sigmoid),
    "log(sigmoid(x))": (fw.log, fw.sigmoid),
    "log(x ** -4)": (fw.log, lambda x: x**-4),
    "acos(x / max(|x|))": (fw.acos, lambda x: x / fw.abs(x).max()),
    "acos(x / sqrt(x * x))": (fw.acos, lambda x: x / fw.sqrt(x * x)),
}


def unit(b, share):
    """Draw a power of ten from that share of the dtype's range."""
    reach = int(share * np.log10(np.finfo(b.dtype).max))
    return 10.0 ** int(b.rng.integers(-reach, reach + 1))


def constant(b, array):
    return b.add("constant", lambda: fw.to_tensor(array))


def equal_terms(b):
    """Compute one formula twice, from operands that the compiler cannot know to be equal."""
    shape = [b.pick(ROWS), b.pick([1, 3])]
    size = unit(b, b.pick([0, 0.5]))
    x, y = (b.input(b.array(shape, b.dtype) * size) for _ in range(2))
    origin = b.pick(["argument", "constant", "result", "layer"])
    if origin == "layer":
        weights = constant(b, b.array([shape[1], 6], b.dtype))
        x, y = (b.add("matmul", fw.matmul, k, weights) for k in (x, y))
        twin = b.add("multiply", fw.multiply, x, b.input(np.ones((), b.dtype)))
    elif origin == "constant":
        twin = constant(b, b.values[x].numpy())
    else:
        twin = b.input(b.values[x].numpy())
    formulas = EXACT if origin == "result" else EXACT | APPROXIMATE
    for _ in range(b.rng.integers(1, 4)):
        name = b.pick(list(formulas))
        x, twin = (b.add(name, formulas[name], k, y) for k in (x, twin))
    if origin == "result":
        twin = b.input(b.values[twin].numpy())
    name = b.pick(list(AT_ZERO))
    return b.add(name, AT_ZERO[name], b.add("subtract", fw.subtract, x, twin))


def bounded_function(b):
    shape = [b.pick(ROWS), 2]
    sizes = b.pick([10, 120, unit(b, 1)]) * 10 ** b.rng.uniform(b.pick([-1, -10]), 0, shape)
    x = b.input((sizes * b.rng.choice([-1, 1], shape)).astype(b.dtype))
    name = b.pick(list(BOUNDED))
    outer, inner = BOUNDED[name]
    return b.add(f"outside of {name}", outer, b.add(f"inside of {name}", inner, x))


def residual_in_units(b):
    """Add up derivatives of a network whose inputs, output and coefficients have any size."""
    order = int(b.rng.integers(1, 5))
    length = unit(b, 0.5 / order if b.chance(0.5) else 0.3)
    # The derivatives are about `size / length**order`, which must be a normal number.
    exponent = np.clip(order * np.log10(length), -30, 30) if b.chance(0.7) else 0
    size = 10.0**exponent
    activation = b.pick([fw.tanh, fw.sin, fw.sigmoid])
    weights = [b.array(shape, b.dtype) for shape in ([2, 6], [6, 6], [6, 1])]
    rows = b.pick(ROWS[:2])
    shape = b.pick([[], [rows, 1]])
    coefficients = [b.array(shape, b.dtype) * unit(b, b.pick([0, 0, 0.9])) for _ in range(2)]

    def residual(x, *coefficients):
        x = x.detach()
        x.stop_gradient = False
        u = x / length
        for matrix in weights[:-1]:
            u = activation(u @ fw.to_tensor(matrix / 2))
        terms = [u @ fw.to_tensor(weights[-1]) * size] * 2
        for _ in range(order):
            slopes = [fw.grad(term, x, create_graph=True)[0] for term in terms]
            terms = [slope[:, k : k + 1] for k, slope in enumerate(slopes)]
        return coefficients[0] * terms[0] + coefficients[1] * terms[1]

    x = b.input(b.array([rows, 2], b.dtype) * length)
    text = f"order {order} of {activation.__name__} net, length {length:g}, size {size:g}"
    return b.add(text, residual, x, *(b.input(np.asarray(c)) for c in coefficients))


def generate_edge_case(seed):
    """The program of that seed."""
    b = Builder(seed)
    b.dtype = b.pick(["float32", "float32", "float64"])
    b.has_specials = False
    b.max_elements = 6 * max(ROWS)
    with np.errstate(all="ignore"):
        output = b.pick([equal_terms, equal_terms, bounded_function, residual_in_units])(b)
    return Program(seed, b.steps, [output], order=0, transform=None, strict=True)
