"""The main entry points document each argument, and have an example that runs."""

import doctest
import inspect
import re
from unittest import mock

import numpy as np
import pytest

import framework as fw
import prim
from prim import registry

ENTRY_POINTS = [
    fw.to_tensor,
    fw.grad,
    fw.testing.check_vjp,
    fw.testing.check_jvp,
    fw.testing.check_op,
    fw.jit.to_static,
    fw.jit.auto_compile,
    fw.static.Executor,
    fw.static.gradients,
    prim.prim_guard,
    prim.register_primitive,
    prim.composite,
    *(getattr(fw.func, name) for name in fw.func.__all__),
    *filter(inspect.isclass, (getattr(fw.optimizer, name) for name in fw.optimizer.__all__)),
]


def name_of(documented):
    return f"{documented.__module__}.{documented.__qualname__}"


@pytest.mark.parametrize("documented", [*ENTRY_POINTS, fw.static.Executor.run], ids=name_of)
def test_the_arguments_are_those_documented(documented):
    section = inspect.getdoc(documented).partition("\nArgs:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    (\w[\w, ]*):", section, re.MULTILINE)
    listed = [name for entry in entries for name in entry.split(", ")]
    function = documented.__init__ if inspect.isclass(documented) else documented
    assert sorted(listed) == sorted(inspect.signature(function).parameters.keys() - {"self"})


@pytest.mark.parametrize("documented", ENTRY_POINTS, ids=name_of)
def test_the_example_gives_what_it_shows(documented):
    names = {"fw": fw, "np": np, "prim": prim}
    test = doctest.DocTestParser().get_doctest(
        documented.__doc__, names, name_of(documented), "", 0
    )
    # Some register an op, which other tests in this process must not meet.
    with mock.patch.dict(registry._OPS):
        failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed
