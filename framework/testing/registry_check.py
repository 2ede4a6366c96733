"""Checks a registered op from the samples that it declares."""

import numpy as np

from framework.core import tree
from framework.testing.calls import isolated
from framework.testing.op_check import check_op
from framework.testing.vjp_check import check_vjp
from prim.dtypes import is_inexact
from prim.registry import find_op


def check_registered(name: str, order: int) -> bool:
    """Check every sample of the op, and return whether any had derivatives to check.

    A failure is an `AssertionError`.
    """
    op = find_op(name)
    rng = np.random.default_rng(0)
    differentiated = False
    if not op.samples:
        raise AssertionError(f"The op {name!r} declares no samples, so nothing checks it.")
    for number, sample in enumerate(op.samples):
        arrays = sample.draw(rng)
        with isolated(decompose=False):
            results = op(*arrays, **sample.attrs)
        floating = [
            any(is_inexact(x.dtype) for x in tree.flatten(side)[0]) for side in (arrays, results)
        ]
        try:
            if op.differentiable and all(floating):
                differentiated = True
                check_vjp(op, arrays, sample.attrs, order=order)
            else:
                check_op(op, op, arrays, sample.attrs)
        except AssertionError as error:
            raise AssertionError(f"{name}, sample {number}: {error}") from None
    return differentiated
