"""Reading Python state, such as a learning rate or a mode, from code that may be recorded."""

from framework.core.program import guarded as guarded
from framework.core.program import host_value as host_value
