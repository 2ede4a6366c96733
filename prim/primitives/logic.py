"""Comparisons and bitwise logic. None of them has a gradient."""

import numpy as np

from prim.dtypes import bool_
from prim.families import Elementwise, elementwise
from prim.families.elementwise import ANY, BITS, ORDERED
from prim.samples import Sample

__all__ = [
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "equal",
    "less_equal",
    "less_than",
    "not_equal",
]


def _comparison(name: str, relation: str, ufunc: np.ufunc, accepts: str) -> Elementwise:
    doc = f"Tell whether the first operand is {relation} the second."
    return elementwise(
        name, doc=doc, numpy=ufunc, derivative=(None, None), accepts=accepts, returns=bool_
    )


def _bitwise(name: str, ufunc: np.ufunc) -> Elementwise:
    return elementwise(
        f"bitwise_{name}",
        doc=f"Compute the bitwise {name}; on bools, the logical one.",
        numpy=ufunc,
        derivative=(None,) * ufunc.nin,
        accepts=BITS,
        samples=[
            Sample(*operands[: ufunc.nin])
            for operands in (
                np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool),
                np.array([[12, -7, 0], [10, 3, 5]]),
            )
        ],
    )


equal = _comparison("equal", "equal to", np.equal, ANY)
not_equal = _comparison("not_equal", "different from", np.not_equal, ANY)
less_than = _comparison("less_than", "below", np.less, ORDERED)
less_equal = _comparison("less_equal", "at most", np.less_equal, ORDERED)

bitwise_and = _bitwise("and", np.bitwise_and)
bitwise_or = _bitwise("or", np.bitwise_or)
bitwise_xor = _bitwise("xor", np.bitwise_xor)
bitwise_not = _bitwise("not", np.invert)
