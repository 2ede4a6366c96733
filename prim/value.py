"""What ops take and give."""

from typing import Any, TypeAlias

# A NumPy array or scalar, or an `Operand`.
Value: TypeAlias = Any
# Anything with a shape and a dtype: a value, or a `Type`.
HasType: TypeAlias = Any
# A Python number, which as an operand takes its neighbours' dtype.
Scalar: TypeAlias = bool | int | float
