"""`make docs` builds without a warning, and its reference describes every public name."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from xml.etree import ElementTree

import pytest
from bs4 import BeautifulSoup
from support import ROOT

import stoker
from stoker import cli

PACKAGES = [
    stoker,
    import_module("stoker.tree"),
    *filter(inspect.ismodule, map(vars(stoker).get, stoker.__all__)),
]


def described_in(folder):
    """The pages' Python and C++ entries that have text of their own, by id."""
    ids = set()
    for page in folder.glob("*.html"):
        for entry in BeautifulSoup(page.read_text(), "html.parser").select("dl.py, dl.cpp"):
            if entry.select_one(":scope > dd > p"):
                ids.update(tag["id"] for tag in entry.select(":scope > dt[id], :scope > dt [id]"))
    return ids


def public_objects():
    """Each object with all of its public names. A constant counts under each name by itself."""
    found = {}
    for module in PACKAGES:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.ismodule(value):
                found.setdefault(value if callable(value) else path, []).append(path)
    return found


def members_of(kind):
    """Those that it adds to its public bases. The guides' tables have the configs' options."""
    bases = [each for each in kind.__mro__[1:] if not each.__name__.startswith("_")]
    names = {*dir(kind), *vars(kind).get("__annotations__", ())}
    names -= {name for base in bases for name in dir(base)}
    if kind in (stoker.AcceleratorConfig, stoker.TrainerConfig):
        names -= kind().to_dict().keys()
    docstrings = {name: getattr(kind, name, None).__doc__ for name in names if name[0] != "_"}
    return [name for name, text in docstrings.items() if ":meta private:" not in (text or "")]


def missing_from_python(site):
    described = described_in(site / "html/reference/python")
    for value, paths in public_objects().items():
        members = [f".{name}" for name in members_of(value)] if inspect.isclass(value) else []
        for member in ["", *members]:
            if not any(path + member in described for path in paths):
                yield paths[0] + member


def missing_from_cpp(site):
    """Doxygen has refused any member without a comment, and each class brings its members."""
    described = described_in(site / "html/reference/cpp")
    namespaces = [ElementTree.parse(file) for file in site.glob("xml/namespacestoker*.xml")]
    assert namespaces
    for namespace in namespaces:
        names = {each.get("refid"): each.text for each in namespace.iter("innerclass")}
        names |= {each.get("id"): each.findtext("name") for each in namespace.iter("memberdef")}
        yield from (name for key, name in names.items() if key not in described)


def loaded_from_other_hosts(site):
    loading = r'<(?:link|script|img|iframe)\b[^>]*(?:href|src)="(?:\w+:)?//[^>]*'
    for page in site.rglob("*.html"):
        yield from re.findall(loading, page.read_text())
    for sheet in site.rglob("*.css"):
        yield from re.findall(r"(?:url\(|@import )[\"']?(?:https?:)?//.{0,80}", sheet.read_text())


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("doxygen") and not os.environ.get("STOKER_REQUIRE_DOXYGEN"),
    reason="needs Doxygen",
)
def test_the_site_builds_and_describes_every_public_name(tmp_path):
    """It is one test, so that pytest's workers do not each build the site."""
    places = f"VENV={sys.prefix}", f"SITE={tmp_path}"
    command = ["make", "-C", ROOT, "docs", "--assume-old=setup", *places]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert list(missing_from_python(tmp_path)) == []
    assert list(missing_from_cpp(tmp_path)) == []
    assert list(loaded_from_other_hosts(tmp_path / "html")) == []


def test_the_reference_has_every_command_and_flag():
    rows = (ROOT / "docs/reference/cli.md").read_text().splitlines()
    (commands,) = (each.choices for each in cli._parser()._actions if each.dest == "command")
    for name, parser in commands.items():
        text = " ".join(row for row in rows if row.startswith(f"| `stoker {name}"))
        assert text, name
        flags = set(re.findall(r"(?<![\w-])--?\w+", text))
        assert flags == parser._option_string_actions.keys() - {"-h", "--help"}
