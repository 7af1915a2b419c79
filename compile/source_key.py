"""A digest of the code that can shape a graph, for the key of its cache entry.

That code is the program's module and the tracer, with all of ours that they import. Where the
files lie does not count, nor do their comments, docstrings and layout.
"""

import ast
import gc
import threading
from collections.abc import Iterator
from pathlib import Path

from neuron_mixtral.compile.cache import key_of

PACKAGE = "neuron_mixtral"
TRACER = f"{PACKAGE}.compile.tracer"

_parsing = threading.Lock()


def source_key(root: Path, module: str) -> str:
    """`root` is the package's folder, and `module` the one that defines the program."""
    found: dict[Path, str] = {}
    pending = [module, TRACER]
    while pending:
        path = root.joinpath(*pending.pop().split(".")[1:])
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if path not in found and path.is_file():
            tree = _parse(path.read_bytes())
            pending += (name for name in _imported(tree) if name.startswith(f"{PACKAGE}."))
            found[path] = ast.dump(_WithoutDocstrings().visit(tree))
    return key_of(*sorted(found.values()))


def _parse(source: bytes) -> ast.Module:
    """Python 3.11 raises SystemError if one parse begins inside another (CPython's gh-106905).

    Only a garbage collection can let that happen, by running other code, so none runs meanwhile.
    """
    with _parsing:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source)
        finally:
            if was_collecting:
                gc.enable()


def _imported(tree: ast.AST) -> Iterator[str]:
    """Every name that could be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node
