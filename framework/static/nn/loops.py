"""Pickles of loaded models may name the loop ops by this path."""

from framework.control.loops import scan as scan
from framework.control.loops import while_loop as while_loop
