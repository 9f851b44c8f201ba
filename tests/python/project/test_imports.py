"""The package's modules import each other without circles."""

import ast
import graphlib
from importlib.util import resolve_name

import pytest
from support import ROOT


def names_imported(file, package):
    """At any depth, so those in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def packages_around(name):
    return {name[:at] for at, letter in enumerate(name) if letter == "."}


def import_graph(folder):
    files = {
        ".".join(file.relative_to(folder.parent).with_suffix("").parts): file
        for file in (*folder.rglob("*.py"), *folder.rglob("*.pyi"))
    }
    graph = {name.removesuffix(".__init__"): set() for name in files}
    for importer, file in files.items():
        for name in names_imported(file, importer.rpartition(".")[0]):
            if run := ({name} | packages_around(name)) & graph.keys():
                # The importer's own packages have begun to run already, and count only where a
                # name is taken from one of them. `from stoker import _C` takes a submodule.
                needed = run - packages_around(importer) | {max(run, key=len)}
                graph[importer.removesuffix(".__init__")] |= needed
    return graph


def circle_in(folder):
    try:
        graphlib.TopologicalSorter(import_graph(folder)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_the_package_has_no_import_circle():
    assert circle_in(ROOT / "python/stoker") is None


@pytest.mark.parametrize(
    ("source", "has_circle"),
    [
        ("from top import c", False),
        ("from top import name", True),
        ("import top.a", True),
        ("def f():\n    from . import a", True),
        ("if TYPE_CHECKING:\n    from top.a import A", True),
        ("from top.inner.d import D", True),
    ],
)
def test_each_kind_of_circle_is_found(source, has_circle, tmp_path):
    (tmp_path / "top/inner").mkdir(parents=True)
    sources = {"__init__": "from top import a", "a": "from top import b", "b": source, "c": ""}
    sources |= {"inner/__init__": "from top import a", "inner/d": ""}
    for name, text in sources.items():
        (tmp_path / f"top/{name}.py").write_text(text)
    assert bool(circle_in(tmp_path / "top")) == has_circle
