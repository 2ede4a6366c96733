"""Sphinx's settings. The site's root is the checkout's, so links work there and in the site."""

import re
import sys
from pathlib import Path

from sphinx.application import Sphinx

import framework

sys.path.insert(0, str(Path(__file__).parent))

project = "primgrad"
release = framework.__version__
root_doc = "README"
include_patterns = ["*.md", "docs/**", "examples/*.md"]
extensions = ["myst_parser", "sphinx.ext.autosummary", "sphinx.ext.napoleon", "api_directive"]

myst_heading_anchors = 3
default_role = "literal"  # Docstrings mark code with single backticks.
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autosummary_generate = False
napoleon_use_ivar = True
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_title = "primgrad"
html_show_copyright = False
html_copy_source = False


def add_navigation(app: Sphinx, name: str, source: list[str]) -> None:
    """Make the sidebar from the tables of pages in the README and the reference's index."""
    if name == "docs/reference/index":
        source[0] += _toctree(re.findall(r"\((\w+)\.rst\)", source[0]))
    if name != root_doc:
        return
    parts: dict[str, list[str]] = {}
    for part, title, page in re.findall(r"^\|(.*?)\| \[(.+?)\]\((\S+)\.md\) \|", source[0], re.M):
        if part.strip():
            entries = parts[part.strip()] = []
        entries.append(f"{title} <{page}>")
    for part, entries in parts.items():
        source[0] += _toctree([f":caption: {part}", *entries])


def _toctree(lines: list[str]) -> str:
    return "\n".join(["", "```{toctree}", ":hidden:", *lines, "```", ""])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
