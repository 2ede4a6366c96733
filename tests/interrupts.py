"""Ctrl-C at a chosen line."""

import sys
from contextlib import suppress


def interrupt_at(count, folders, function):
    """Call `function`, and interrupt the `count`th line that runs in these folders, if any.

    Return whether it was interrupted.
    """

    def trace(frame, event, _):
        nonlocal count
        count -= event == "line"
        if count == 0:
            raise KeyboardInterrupt
        return trace if any(part in frame.f_code.co_filename for part in folders) else None

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            function()
    finally:
        sys.settrace(tracer)
    return count <= 0
