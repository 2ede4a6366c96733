"""The batching rule of the row-sparse ops."""

from typing import Any

import numpy as np

import prim
from prim.layout import batch_size, expand_dims, full
from prim.op import Flags, Rule
from prim.registry import find_op
from prim.shapes import Type
from prim.value import Value


def example_by_example(name: str) -> Rule:
    """Make a batching rule that applies the op of that name to each example in turn.

    Joining the examples' tables into one would let a bad index reach another example's rows.
    """

    def batch(batched: Flags, *operands: Value, **attrs: Any) -> Any:
        op = find_op(name)
        pairs = list(zip(operands, batched, strict=True))
        example_types = [Type(x.shape[has_batch:], x.dtype) for x, has_batch in pairs]
        inferred = op.result_type(example_types, attrs)
        result_types = inferred if op.multiple else [inferred]
        stacks = [[full((0, *shape), 0, dtype)] for shape, dtype in result_types]
        for k in range(batch_size(operands, batched)):
            example = [prim.gather(x, np.asarray(k)) if has_batch else x for x, has_batch in pairs]
            result = op(*example, **attrs)
            for stack, value in zip(stacks, result if op.multiple else [result], strict=True):
                stack.append(expand_dims(value, 0))
        joined = tuple(prim.concat(*stack, axis=0) for stack in stacks)
        return joined if op.multiple else joined[0]

    return batch
