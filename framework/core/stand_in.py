"""Whether primgrad stands in for Paddle, and so follows it where the two are known to differ."""

import sys
from types import ModuleType


class PaddleStandIn(ModuleType):
    """The type of the module `paddle` after `install_as_paddle()`."""


def stands_in_for_paddle() -> bool:
    """Tell whether `install_as_paddle()` is in force."""
    return isinstance(sys.modules.get("paddle"), PaddleStandIn)
