"""`_C.pyi` says what the extension has."""

import ast
import re
import subprocess
import sys

import pytest
from support import ROOT

from stoker import _C

STUB = ast.parse((ROOT / "python/stoker/_C.pyi").read_text())

# By complaint, since stubtest's own allowlist would excuse all that is wrong with a name.
EXCUSED = [
    # pybind11 gives each class a metaclass, and an __init__ that raises if none is bound.
    r"\w+ is inconsistent, metaclass differs",
    r"\w+\.__init__ is inconsistent, stub does not have \*args .*",
    # It has no class methods, and only those can return Self.
    r"\w+\.from_(dict|json) is inconsistent, stub is a classmethod but runtime is not",
    # stubtest does not take Final for read-only, so a test below checks that.
    r"\w+\.\w+ is read-only at runtime but not in the stub",
    # Their options come from tables in C++, and the stub has __getattr__ for them.
    r"(Accelerator|Trainer)Config\.(\w+ is not present in stub|__getattr__ is not present .*)",
]


def members(kind):
    """The stub's nodes of this kind, each with the extension's module or class that holds it."""
    for node in STUB.body:
        if isinstance(node, kind):
            yield _C, node
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield from ((getattr(_C, node.name), n) for n in node.body if isinstance(n, kind))


def parameters_of(function, with_names):
    arguments = function.args
    in_order = arguments.posonlyargs + arguments.args
    positional = [each.arg if with_names else "_" for each in in_order]
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return positional, len(arguments.defaults), {each.arg: bool(value) for each, value in keywords}


@pytest.mark.slow
def test_stubtest_finds_the_same_names_in_both(tmp_path):
    (tmp_path / "mypy.ini").write_text(
        # Reading torch would take most of a minute.
        f"[mypy]\nmypy_path = {ROOT / 'python'}\nfollow_imports = skip\n"
        "[mypy-torch.*]\nfollow_imports_for_stubs = True\n"
    )
    command = [sys.executable, "-m", "mypy.stubtest", "--concise", "--mypy-config-file", "mypy.ini"]
    result = subprocess.run(
        [*command, "stoker._C"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    complaints = [line.removeprefix("stoker._C.") for line in result.stdout.splitlines()]
    assert [line for line in complaints if not re.fullmatch("|".join(EXCUSED), line)] == []
    unused = [each for each in EXCUSED if not any(re.fullmatch(each, x) for x in complaints)]
    assert unused == [], result.stderr


def test_functions_have_the_parameters_that_their_docstrings_show():
    """pybind11 keeps a signature only there, where stubtest does not look."""
    wrong = []
    for owner, stubbed in members(ast.FunctionDef):
        if stubbed.name == "__getattr__":
            continue
        signature = getattr(owner, stubbed.name).__doc__.splitlines()[0].replace("::", ".")
        bound = ast.parse(f"def {signature}: ...").body[0]
        if bound.args.vararg or bound.args.kwarg:
            continue
        with_names = "arg0" not in signature
        if parameters_of(stubbed, with_names) != parameters_of(bound, with_names):
            wrong.append(signature)
    assert wrong == []


def test_attributes_are_final_where_they_cannot_be_set():
    wrong = []
    for owner, stubbed in members(ast.AnnAssign):
        if owner is not _C:
            is_settable = getattr(owner, stubbed.target.id).fset or "__setattr__" in vars(owner)
            if ast.unparse(stubbed.annotation).startswith("Final[") == bool(is_settable):
                wrong.append(f"{owner.__name__}.{stubbed.target.id}")
    assert wrong == []
