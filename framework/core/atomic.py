"""Changes of state that Ctrl-C cannot leave half made."""

import itertools
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

# An object, the name of one of its attributes, and the new value.
Write: TypeAlias = tuple[Any, str, Any]
# A function written in C, then its arguments. It must not fail; no signal handler interrupts it.
NativeCall: TypeAlias = tuple[Any, ...]


def set_atomically(writes: Sequence[Write]) -> None:
    """Set attributes in one C call, during which Python does not handle Ctrl-C."""
    if writes:
        deque(map(setattr, *zip(*writes, strict=True)), maxlen=0)


def call_atomically(calls: Sequence[NativeCall]) -> None:
    """Make several calls of C functions in one, as `set_atomically` does."""
    deque(itertools.starmap(operator.call, calls), maxlen=0)
