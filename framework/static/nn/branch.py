"""Pickles of loaded models may name the `cond` op by this path."""

from framework.control.branch import cond as cond
