"""Runs programs that were written for Paddle, unedited."""

from framework.compat.modules import install_as_paddle

__all__ = ["install_as_paddle"]
