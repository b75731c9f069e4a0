"""A backend's adapter as source code that does not need hetq, cut from the adapter's own source."""

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator
from textwrap import dedent

from hetq.backends import Backend
from hetq.backends.registry import Adapter
from hetq.export.excerpts import defined


def adapter_source(adapter: Adapter, name: str, methods: Iterable[str]) -> str:
    """A class `name` with these methods, after whatever they need from their module."""
    kind, body, globals_ = adapter.kind, dict[str, ast.AST](), dict[str, ast.stmt]()
    wanted = list(methods)
    own = {name for base in kind.__mro__[: kind.__mro__.index(Backend)] for name in vars(base)} - {
        "Options"
    }
    for member in wanted:  # grows by what the methods use of the class
        value = getattr(kind, member, None)
        if member in body or value is None:
            continue
        if not inspect.isfunction(value):
            body[member] = ast.parse(f"{member} = {value!r}").body[0]
            continue
        body[member] = tree = _unannotated(ast.parse(dedent(inspect.getsource(value))).body[0])
        wanted += [
            node.attr
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and node.attr in own
        ]
        globals_ |= {ast.unparse(s): s for s in _needed(tree, value.__module__)}
    backend = adapter.create()
    lines = [
        f"class {name}:",
        f"    options = SimpleNamespace(**{backend.options.model_dump(mode='json')!r})",
        f"    scheme = {backend.scheme!r}",
        *("\n    " + ast.unparse(node).replace("\n", "\n    ") for node in body.values()),
    ]
    return "\n\n\n".join([*globals_, "\n".join(lines)])


def _needed(tree: ast.AST, module: str) -> Iterator[ast.stmt]:
    """The module's top-level statements that `tree` depends on, in their order."""
    statements = ast.parse(inspect.getsource(sys.modules[module])).body
    names, chosen = _used(tree), set()
    while new := [s for s in statements if s not in chosen and names & defined(s)]:
        chosen.update(new)
        names = names.union(*(_used(_unannotated(statement)) for statement in new))
    return (statement for statement in statements if statement in chosen)


def _used(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _unannotated(tree: ast.AST) -> ast.AST:
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return tree
