"""`.. api:: MODULE` documents a module's public names with autodoc, under a table of them.

`:names:` picks some, and `:from:` picks those of some modules or tables in `framework.ops`. A name
in `tests/public_api.txt` that no page documents is a warning.
"""

import inspect
import re
import textwrap
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

from docutils.nodes import Node
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective
from sphinx.util.inspect import signature, stringify_signature

import framework as fw
from prim.op import Op

_LISTING = (Path(__file__).parents[1] / "tests" / "public_api.txt").read_text(encoding="utf-8")
_PUBLIC = re.findall(r"^[\w.]+", _LISTING, re.MULTILINE)
# Their members are documented once, and not again for each subclass.
_SHARED_BASES = ("Tensor", "Layer", "Optimizer", "RuleOptimizer", "LRScheduler")
_BUILT_IN_BASES = ("object", "BaseException", "tuple", "str", "dict", "int")


class Api(SphinxDirective):
    required_arguments = 1
    option_spec: ClassVar = {"names": str.split, "from": str.split}

    def run(self) -> list[Node]:
        (module,) = self.arguments
        members = {name: _resolve(f"{module}.{name}") for name in self._names(module)}
        lines = [f".. currentmodule:: {module}", "", ".. autosummary::", "   :signatures: none", ""]
        lines += [f"   {name}" for name, member in members.items() if callable(member)]
        for name, member in members.items():
            lines += ["", *_entry(name, member)]
        return self.parse_text_to_nodes("\n".join(lines))

    def _names(self, module: str) -> list[str]:
        if "names" in self.options:
            return self.options["names"]
        names = [path.rpartition(".")[2] for path in _PUBLIC if path.rpartition(".")[0] == module]
        if "from" in self.options:
            sources = [_resolve(f"framework.ops.{name}") for name in self.options["from"]]
            chosen = {name for source in sources for name in getattr(source, "__all__", source)}
            names = [name for name in names if name in chosen]
        names.sort(key=lambda name: name not in _SHARED_BASES)
        return [name for name in names if not inspect.ismodule(_resolve(f"{module}.{name}"))]


def _resolve(path: str) -> Any:
    # By attributes alone, since a function may have the name of its own module.
    return resolve_name(path.replace(".", ":", 1))


def _entry(name: str, member: Any) -> list[str]:
    if member is fw.Tensor:
        return _tensor_entry()
    if inspect.isclass(member):
        bases = ", ".join(_SHARED_BASES + _BUILT_IN_BASES)
        return [f".. autoclass:: {name}", "   :members:", f"   :inherited-members: {bases}"]
    if isinstance(member, Op):
        kind = "primitive" if member.is_primitive else "composite"
        text = textwrap.indent(f"{inspect.getdoc(member)}\n\nA {kind}.", "   ")
        return [f".. function:: {name}(*operands, **attributes)", "", text]
    return [f".. autofunction:: {name}" if callable(member) else f".. data:: {name}"]


def _tensor_entry() -> list[str]:
    """Document the members of `Tensor`, with only a link for those that are also functions."""
    paths = {name: f"linalg.{name}" for name in fw.linalg.__all__}
    paths |= {name: name for name in fw.ops.__all__}
    methods = sorted(name for name in paths if callable(getattr(fw.Tensor, name, None)))
    links = ", ".join(f":func:`{name} <{paths[name]}>`" for name in methods)
    options = ["   :members:", f"   :exclude-members: {', '.join(methods)}"]
    return [".. autoclass:: Tensor", *options, "", f"These functions are methods too: {links}."]


def _optimizer_signature(app: Sphinx, kind: str, name: str, member: Any, *_: Any) -> Any:
    # autodoc prefers `__new__`, which in an optimizer takes anything.
    if kind == "class" and issubclass(member, fw.optimizer.Optimizer):
        return stringify_signature(signature(member.__init__, True), show_annotation=False), None
    return None


def _warn_of_missing_names(app: Sphinx, environment: BuildEnvironment) -> None:
    # By identity, since Paddle's older paths are other names for the same objects.
    names = environment.domains.python_domain.objects.keys() & _PUBLIC
    documented = {id(_resolve(name)) for name in names}
    for path in _PUBLIC:
        parent, _, name = path.rpartition(".")
        if inspect.ismodule(module := _resolve(parent)):
            member = getattr(module, name)
            if not inspect.ismodule(member) and id(member) not in documented:
                logging.getLogger(__name__).warning(f"{path} is not in the API reference")


def setup(app: Sphinx) -> None:
    app.add_directive("api", Api)
    app.connect("env-check-consistency", _warn_of_missing_names)
    app.connect("autodoc-process-signature", _optimizer_signature)
