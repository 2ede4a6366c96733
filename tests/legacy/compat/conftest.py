import importlib
import sys

import pytest

import framework as fw


@pytest.fixture
def paddle():
    fw.compat.install_as_paddle()
    with fw.prim_guard(False):
        yield importlib.import_module("paddle")
    for name in [name for name in sys.modules if name.split(".")[0] == "paddle"]:
        del sys.modules[name]
