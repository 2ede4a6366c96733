"""Lists every public name with its signature. `python -m tests.public_api` rewrites the list."""

import inspect
import re
from functools import cached_property
from pathlib import Path

import framework
import prim
from framework.compat import pir

LISTING = Path(__file__).with_name("public_api.txt")
# Packages that the engine is built from. They are attributes of `framework` only because it imports
# them.
INTERNAL = {
    f"framework.{name}"
    for name in ("calculus", "compiler", "deferred", "dygraph", "ops", "storage")
}


def describe():
    """One line for each public module, function, class, member and constant."""
    # `install_as_paddle()` adds these for good, so they are listed whether or not it has run.
    pir.add_tensor_members()
    seen = {}
    return [line for module in (framework, prim) for line in _module(module.__name__, module, seen)]


def _module(path, module, seen):
    seen[id(module)] = path
    declared = getattr(module, "__all__", None)
    names = sorted(declared or (name for name in dir(module) if not name.startswith("_")))
    for name in names:
        member = getattr(module, name)
        here = f"{path}.{name}"
        if inspect.ismodule(member):
            if not declared and (
                here in INTERNAL or path == "prim" or not hasattr(member, "__all__")
            ):
                continue
            yield from (
                [f"{here} = {seen[id(member)]}"]
                if id(member) in seen
                else _module(here, member, seen)
            )
        elif inspect.isclass(member) and _is_ours(member):
            yield from (
                [f"{here} = {seen[id(member)]}"]
                if id(member) in seen
                else _class(here, member, seen)
            )
        else:
            yield here + _signature(member)


def _class(path, kind, seen):
    seen[id(kind)] = path
    is_plain = "__new__" not in vars(kind) or issubclass(kind, tuple)
    made_by_new = "" if is_plain else _signature(kind.__new__).replace("(cls, ", "(")
    yield path + (_signature(kind.__init__) or made_by_new)
    # What a class takes from Tensor, Layer or Optimizer is listed once, under that base.
    shared = [
        base
        for base in (framework.Tensor, framework.nn.Layer, framework.optimizer.Optimizer)
        if base is not kind
    ]
    owners = [base for base in reversed(kind.__mro__) if _is_ours(base) and base not in shared]
    for name, member in sorted(
        {name: member for base in owners for name, member in vars(base).items()}.items()
    ):
        if isinstance(member, property | cached_property) and not name.startswith("_"):
            yield f"{path}.{name}"
        elif not name.startswith("_") or (
            name not in _SET_UP and name.endswith("__") and inspect.isfunction(member)
        ):
            function = getattr(member, "__func__", member)
            if not inspect.isfunction(function) or function.__code__.co_filename.startswith(
                _SOURCES
            ):
                yield f"{path}.{name}{_signature(function)}"


# The last is Python's own, from 3.14.
_SET_UP = ("__init__", "__post_init__", "__annotate_func__")
_SOURCES = tuple(str(Path(package.__file__).parent) for package in (framework, prim))


def _is_ours(kind):
    return kind.__module__.partition(".")[0] in ("framework", "prim")


def _signature(member):
    if not inspect.isfunction(member):
        return ""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()
    ]
    return re.sub(r" at 0x[0-9a-f]+", "", str(inspect.Signature(parameters)))


if __name__ == "__main__":
    LISTING.write_text("\n".join(describe()) + "\n", encoding="utf-8")
