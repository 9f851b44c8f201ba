"""The site's settings for Sphinx. `make docs` builds it."""

import os
import re
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

from sphinx.pycode import ModuleAnalyzer

import stoker

project = html_title = "Stoker"
release = stoker.__version__
extensions = ["breathe", "myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["site"]
myst_heading_anchors = 4
highlight_language = "none"

# Every reference must resolve, but for other libraries' types, type variables and namespaces.
nitpicky = True
nitpick_ignore_regex = [
    ("py:.*", r"(argparse|collections|contextlib|os|pathlib|re|torch|typing\w*)\..*"),
    ("cpp:identifier", r"(at|c10d?|std|torch)(::.*)?|u?int\d+_t|size_t|Iterator|LossClosure"),
    ("py:class", r"(.*\.)?(AnyTrainer|Arguments|Function|Model|Result)"),
    ("cpp:identifier", r"(stoker::)?(checkpoint|distributed|options|profile|quant|tree)|stoker"),
]

html_theme = "furo"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_copy_source = html_show_copyright = html_show_sphinx = False

default_role = "literal"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 84
toc_object_entries_show_parents = "hide"

breathe_projects = {"stoker": str(Path(os.environ["SITE"], "xml"))}
breathe_default_project = "stoker"
breathe_default_members = ("members",)
breathe_show_include = False


def use_stub():
    """Swap the extension's names for its stub's, which have their types and full docstrings."""
    extension = stoker._C
    loader = SourceFileLoader(extension.__name__, str(Path(stoker.__file__).with_name("_C.pyi")))
    stub = module_from_spec(spec_from_loader(loader.name, loader))
    sys.modules[loader.name] = stub
    exec(f"from __future__ import annotations\n{loader.get_source(loader.name)}", vars(stub))
    for module in (stoker, stoker.distributed, stoker.profiler):
        for name in module.__all__:
            if getattr(module, name) is getattr(extension, name, None):
                setattr(module, name, getattr(stub, name))


# These take their options from tables in C++.
CONFIGS = {
    "stoker.AcceleratorConfig": stoker.AcceleratorConfig().to_dict(),
    "stoker.TrainerConfig": stoker.TrainerConfig().to_dict(),
}
use_stub()

# Sphinx looks for a constant's docstring only in the module that exports it.
for public, private in {"stoker.distributed": "_specs", "stoker.tree": "_nodes"}.items():
    docstrings = ModuleAnalyzer.for_module(f"{public}.{private}").find_attr_docs()
    ModuleAnalyzer.for_module(public).find_attr_docs().update(docstrings)


def mend_signature(app, what, name, obj, options, signature, result):
    if name in CONFIGS:
        signature = f"({', '.join(f'{key}={value!r}' for key, value in CONFIGS[name].items())})"
    # Sphinx cannot parse a default such as <factory>.
    return signature and re.sub(r"<[^>]+>", "...", signature), result


def link_guides(app, what, name, obj, options, lines):
    lines[:] = [re.sub(r"\bdocs/(\w+)\.md", r":doc:`the guide </\1>`", line) for line in lines]


def add_navigation(app, page, source):
    """It is kept out of index.md, which GitHub shows too."""
    if page == "index":
        source[0] += f"\n```{{eval-rst}}\n{Path(app.confdir, 'navigation.rst').read_text()}```\n"


def setup(app):
    app.connect("autodoc-process-signature", mend_signature)
    app.connect("autodoc-process-docstring", link_guides)
    app.connect("source-read", add_navigation)
