"""Real text that every machine has: the documented functions of Python's own library."""

import ast
from collections.abc import Iterator
from pathlib import Path

LIBRARY = Path(ast.__file__).parent


def documented_functions(pattern: str) -> Iterator[tuple[str, str]]:
    """The code and the docstring of each, in the library's files that match `pattern`."""
    for path in sorted(LIBRARY.glob(pattern)):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                node.body = node.body[1:] or [ast.Pass()]
                yield ast.unparse(node), docstring
