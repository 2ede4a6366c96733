"""Paddle's two enumerations of dtypes. The members of both are our own dtype objects."""

from typing import Any

import numpy as np

from prim.dtypes import SUPPORTED


class _DTypeNames(type):
    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, np.dtype)


_MEMBERS = {dtype.name.upper(): dtype for dtype in SUPPORTED}

DataType = _DTypeNames("DataType", (), _MEMBERS)


class VarDesc:
    """Holds the older enumeration, which writes FP32 for FLOAT32."""

    VarType = _DTypeNames(
        "VarType", (), {name.replace("FLOAT", "FP"): dtype for name, dtype in _MEMBERS.items()}
    )
