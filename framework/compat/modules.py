"""The modules that stand for `paddle` and its submodules."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from framework.compat import pir
from framework.compat.legacy import legacy_paths
from framework.core.stand_in import PaddleStandIn

# Our packages that Paddle lacks, or has with another meaning.
_OURS_ALONE = {"autojac", "compat", "func", "parallel", "profiler", "storage", "testing", "tree"}


class PaddleModule(PaddleStandIn):
    """A module of the given names. Its `AttributeError` says that primgrad stands in for Paddle."""

    def __init__(self, name: str, names: Mapping[str, Any]) -> None:
        super().__init__(name)
        vars(self).update(
            names,
            __all__=sorted(name for name in names if not name.startswith("_")),
            __path__=[],
            __spec__=ModuleSpec(name, None, is_package=True),
        )

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{self.__name__}.{name} is not provided by primgrad, which stands in for Paddle here",
            name=name,
            obj=self,
        )


def _public_names(module: Any) -> dict[str, Any]:
    names = getattr(module, "__all__", None)
    if not names:
        names = [name for name in dir(module) if not name.startswith("_")]
    members = {name: getattr(module, name) for name in names}
    return {name: member for name, member in members.items() if not isinstance(member, ModuleType)}


def _submodules(path: str, module: ModuleType) -> Iterator[tuple[str, ModuleType]]:
    """Yield a module and, at any depth, those that it names in `__all__`, each with its path."""
    yield path, module
    for name in getattr(module, "__all__", ()):
        if isinstance(member := getattr(module, name), ModuleType):
            yield from _submodules(f"{path}.{name}", member)


def install_as_paddle() -> None:
    """Make `import paddle` and its submodules resolve to primgrad, for the rest of this process.

    Call it before anything imports `paddle`. A second call does nothing. From then on, an
    in-place change of a view, such as `x.detach()` or `x.T`, reaches its source as in Paddle.
    """
    present = sys.modules.get("paddle")
    if isinstance(present, PaddleModule):
        return
    if present is not None:
        raise RuntimeError(
            "install_as_paddle: Paddle itself is already imported. "
            "Call this before `import paddle`."
        )
    top = importlib.import_module("framework")
    contents = {"paddle": _public_names(top), "paddle.tensor": _public_names(top.ops)}
    for name in {*top._PACKAGES, "linalg"} - _OURS_ALONE:
        for path, package in _submodules(f"paddle.{name}", getattr(top, name)):
            contents[path] = _public_names(package)
    for path, names in legacy_paths().items():
        contents.setdefault(path, {}).update(names)

    modules = {path: PaddleModule(path, names) for path, names in contents.items()}
    modules["paddle.framework.core"] = modules["paddle.base.core"]
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(modules[parent], name, module)
    pir.add_tensor_members()
    sys.modules.update(modules)
