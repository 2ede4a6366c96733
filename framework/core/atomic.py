"""Changes of state that Ctrl-C cannot leave half made."""

import itertools
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

# An object, the name of one of its attributes, and the new value.
Write: TypeAlias = tuple[Any, str, Any]
# A function written in C and then its arguments. It cannot fail, and no signal handler runs during it.
NativeCall: TypeAlias = tuple[Any, ...]


def set_atomically(writes: Sequence[Write]) -> None:
    """Set attributes in one C call. Python handles Ctrl-C only between bytecodes, so never midway."""
    if writes:
        deque(map(setattr, *zip(*writes, strict=True)), maxlen=0)


def call_atomically(calls: Sequence[NativeCall]) -> None:
    """`set_atomically` for any calls of functions written in C."""
    deque(itertools.starmap(operator.call, calls), maxlen=0)
