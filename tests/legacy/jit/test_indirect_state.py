"""State that Python reaches with no instruction of its own: through native hooks and registries."""

import abc
import collections
import io
import logging
import random
import sys
import types
import typing

import numpy as np
import pytest

import framework as fw
from framework.jit import to_static as jit
from framework.jit import tracing, watching
from framework.jit.obstacles import CallMode
from prim.errors import NotConcreteError

pytestmark = pytest.mark.filterwarnings("ignore:to_static")
ONE = fw.ones([])


def follows(read, change, traced=True):
    """Check that a compiled function sees the change that `read` sees."""
    f = jit(lambda x: x * read())
    before = read()
    assert [float(f(ONE)), float(f(ONE))] == [before, before]
    change()
    assert float(f(ONE)) == read() != before
    assert (not f.explain(ONE).of(CallMode)) == traced


@pytest.mark.parametrize("getter", [dict.get, dict.__getitem__])
def test_a_dict_whose_items_are_attributes(getter):
    class Config(dict):
        __getattr__ = getter
        __setattr__ = dict.__setitem__

    config = Config(rate=1.0, time=0.0)
    follows(lambda: config.rate, lambda: config.update(rate=2.0))

    @jit
    def step(x):
        config.time = config.time + 0.5
        return x * config.time

    assert [float(step(ONE)) for _ in range(3)] == [0.5, 1, 1.5]
    reset = jit(lambda: setattr(config, "rate", 7.0))
    for _ in range(2):
        config.rate = 0.0
        reset()
        assert config["rate"] == 7


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("__getitem__", lambda x: x["rate"]),
        ("__call__", lambda x: x("rate")),
        ("__getattr__", lambda x: x.rate),
    ],
)
def test_a_special_method_that_is_another_object_s_method(name, read):
    table = {"rate": 1.0}
    facade = type("Facade", (), {name: table.get})()
    follows(lambda: read(facade), lambda: table.update(rate=2.0))


def test_a_special_method_that_draws():
    class Noise:
        __call__ = staticmethod(random.Random(0).random)

    noise = Noise()
    twin = random.Random(0)
    f = jit(lambda x: x * noise())
    assert [float(f(ONE)) for _ in range(3)] == pytest.approx([twin.random() for _ in range(3)])


def test_the_getattr_of_a_module():
    table = {"rate": 1.0}
    module = types.ModuleType("settings")
    module.__getattr__ = table.get
    follows(lambda: module.rate, lambda: table.update(rate=2.0))
    follows(lambda: module.rate, lambda: setattr(module, "__getattr__", lambda _: 3.0))


@pytest.mark.parametrize(
    "check", [lambda cls, base: isinstance(cls(), int | base), lambda *pair: issubclass(*pair)]
)
def test_a_class_that_is_registered_later(check):
    base = abc.ABCMeta("Base", (), {})
    cls = type("Late", (), {})
    follows(lambda: 1 + check(cls, base), lambda: base.register(cls))


def test_a_native_method_behind_a_ufunc_or_a_map():
    table = {"rate": 1.0}
    lookup = np.frompyfunc(table.get, 1, 1)
    follows(lambda: lookup("rate"), lambda: table.update(rate=2.0))
    state = types.SimpleNamespace(rate=1)
    follows(
        lambda: int(*map("{0.rate}".format, [state])),
        lambda: setattr(state, "rate", 2),
        traced=False,
    )


def test_the_fields_of_built_in_types():
    class Quantity(float):
        __slots__ = ("scale",)

    quantity = Quantity()
    quantity.scale = 1.0
    follows(lambda: quantity.scale, lambda: setattr(quantity, "scale", 2.0))
    error = ValueError(1)
    follows(lambda: int(str(error)), lambda: setattr(error, "args", (2,)))
    table = collections.defaultdict(int)
    follows(lambda: table.copy()[0], lambda: setattr(table, "default_factory", lambda: 2))


def test_an_old_error_that_is_raised_again():
    error = KeyError(1)

    def read():
        try:
            raise error
        except KeyError as caught:
            return caught.args[0]

    follows(read, lambda: setattr(error, "args", (2,)))


def test_an_old_object_that_is_initialised_again():
    class Clock:
        time = 0.0

        def __init__(self):
            self.time += 1.0

    clock = Clock()
    f = jit(lambda x: list(map(Clock.__init__, [clock])) and x * clock.time)
    assert [float(f(ONE)) for _ in range(3)] == [2, 3, 4]


@pytest.mark.parametrize("target", ["state.flag", "flag"])
def test_a_deletion_that_may_fail(target):
    state = types.SimpleNamespace(flag=True)
    namespace = {"state": state, "flag": True}
    source = f"""def consume(x):
        global flag
        try:
            del {target}
        except (AttributeError, NameError):
            return x * 0
        return x * 1"""
    exec(source, namespace)
    f = jit(namespace["consume"])
    assert [float(f(ONE)) for _ in range(3)] == [1, 0, 0]


def test_what_a_generator_expression_iterates_over():
    table = {1: 1.0}
    follows(lambda: sum(key for key in table), lambda: table.update({2: 2.0}))


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in Python 3.15")
def test_a_lazy_import():
    namespace = {}
    exec("lazy from colorsys import ONE_THIRD\nf = lambda x: x * round(6 * ONE_THIRD)", namespace)
    f = jit(fw.testing.assert_max_traces(namespace["f"], n=1))
    assert [float(f(ONE)) for _ in range(3)] == [2, 2, 2]


def test_disabled_logging_and_type_hints_keep_one_trace(caplog):
    class Hint:
        pass

    calls = 0

    @jit
    def f(x):
        nonlocal calls
        calls += 1
        logging.getLogger("quiet").debug("step")
        return typing.cast(typing.Sequence[Hint], x) * 2

    assert [float(f(ONE)) for _ in range(3)] == [2, 2, 2]
    assert calls == 1, f.explain(ONE)
    with caplog.at_level(logging.DEBUG, "quiet"), pytest.warns(UserWarning, match="deferred"):
        f(ONE), f(ONE)
    assert caplog.messages == ["step", "step"]


def test_a_print_under_full_graph_is_a_skipped_write(monkeypatch):
    class Output(io.StringIO):
        def write(self, text):
            return super().write(text)

    monkeypatch.setattr(sys, "stdout", Output())
    f = jit(lambda x: print("shape", x.shape) or x * 2, full_graph=True)
    with pytest.warns(UserWarning, match="standard output") as warned:
        assert [float(f(ONE)) for _ in range(3)] == [2, 2, 2]
    assert sys.stdout.getvalue() == "shape []\n" and len(warned) == 1
    with pytest.raises(NotConcreteError):
        jit(lambda x: print("first") or float(x), full_graph=True)(ONE)


def test_a_tensor_that_is_printed_under_full_graph_shows_its_value(capsys):
    f = jit(lambda x: print("loss", x * 2), full_graph=True)
    f(ONE), f(ONE * 2)
    assert capsys.readouterr().out == f"loss {ONE * 2!s}\nloss {ONE * 4!s}\n"


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_python_whose_frames_cannot_be_read_runs_deferred(monkeypatch, full_graph):
    for module in (tracing, watching):
        monkeypatch.setattr(module, "IS_READABLE", False)
    rates = [1.0]
    f = jit(lambda x: x * rates[0], full_graph=full_graph)
    with pytest.warns(UserWarning, match="runs deferred"):
        assert float(f(ONE)) == 1
    rates[0] = 2.0
    assert float(f(ONE)) == 2
