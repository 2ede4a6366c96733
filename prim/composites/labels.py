"""Class labels and the row numbers of a table."""

import numpy as np

from prim.dtypes import int64
from prim.errors import DTypeError
from prim.families import composite
from prim.layout import astype
from prim.primitives import select, size_value
from prim.samples import Sample
from prim.value import Value

__all__ = ["label_index"]


def _label_index(labels: np.ndarray, *, count: int) -> np.ndarray:
    if labels.dtype.kind not in "iu":
        raise DTypeError("labels must be integers")
    if labels.size and not 0 <= labels.min() <= labels.max() < count:
        wrong = labels.min() if labels.min() < 0 else labels.max()
        raise IndexError(
            f"The label or id {wrong} is out of range: it must be at least 0 and below {count}."
        )
    return labels.astype(np.int64, copy=False)


@composite(samples=[Sample(np.array([[2, 0], [1, 2]]), count=3)], kernel=_label_index)
def label_index(labels: Value, *, count: int) -> Value:
    """Turn labels into indices for `gather`, which then refuses a negative one."""
    if labels.dtype.kind not in "iu":
        raise DTypeError("labels must be integers")
    labels = astype(labels, int64)
    return select(labels < 0, labels - size_value(size=count, dtype=int64), labels)
