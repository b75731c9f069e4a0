"""A backend's adapter as source code that does not need hetq, cut from the adapter's own source."""

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent, indent

from hetq.backends import Backend
from hetq.backends.registry import Adapter
from hetq.export.excerpts import bound, defined, is_own, own_imports


def adapter_source(adapter: Adapter, name: str, methods: Iterable[str]) -> list[str]:
    """Statements that end in a class `name` with these methods, after whatever they need."""
    backend, bases = adapter.create(), adapter.kind.__mro__
    own = {member for base in bases[: bases.index(Backend)] for member in vars(base)}
    own = own - {"Options"} | {"tuning"}
    needs, wanted = list[str](), list(methods)
    # A method that calls `super()` needs the one that it overrides, in a class further up.
    layers = [
        [
            f"options = SimpleNamespace(**{backend.options.model_dump(mode='json')!r})",
            f"scheme = {backend.scheme!r}",
        ]
    ]
    for member in wanted:  # grows by what the methods use of the class
        if not inspect.isfunction(getattr(adapter.kind, member, None)):
            if (value := getattr(backend, member, None)) is not None:
                layers[0].append(f"{member} = {value!r}")
            continue
        versions = (getattr(base, member) for base in bases if member in vars(base))
        for depth, method in enumerate(versions):
            tree = _unannotated(ast.parse(dedent(inspect.getsource(method))).body[0])
            attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            wanted += sorted((attributes & own).difference(wanted))
            needs += definitions(method.__module__, _used(tree))
            needs += _pulled_in(tree)
            layers += [[]] * (depth == len(layers))
            layers[depth].append(ast.unparse(tree))
            if "super" not in _used(tree):
                break
    names = [name, *(f"{name}Base{depth}" for depth in range(1, len(layers)))]
    classes = [
        f"class {title}({parent}):\n".replace("()", "") + indent("\n\n".join(members), "    ")
        for title, parent, members in zip(names, [*names[1:], ""], layers, strict=True)
    ]
    return [*needs, *reversed(classes)]


def definitions(module: str, names: set[str]) -> Iterator[str]:
    """A module's top-level statements that these names depend on, and those of hetq's others."""
    tree = ast.parse(_source(module))
    chosen: set[ast.stmt] = set()
    while new := [s for s in tree.body if s not in chosen and names & defined(s)]:
        chosen.update(new)
        names = names.union(*(_used(_unannotated(statement)) for statement in new))
    kept = ast.Module([statement for statement in tree.body if statement in chosen], [])
    for statement in kept.body:
        if isinstance(statement, ast.ImportFrom):
            statement.names = [each for each in statement.names if bound(each) in names]
    yield from _pulled_in(kept)
    yield from map(ast.unparse, kept.body)


def _pulled_in(tree: ast.AST) -> list[str]:
    """What `tree` imports from hetq. Those imports are taken out of it."""
    taken = dict.fromkeys(own_imports(tree))
    found = [text for module, name in taken if name for text in definitions(module, {name})]

    class WithoutHetq(ast.NodeTransformer):
        def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom | None:
            if not is_own(node.module):
                return node
            for alias in node.names:
                if any(module == f"{node.module}.{alias.name}" for module, _ in taken):
                    # A module's members are now those of this one file.
                    found.append(f"{bound(alias)} = sys.modules[__name__]")
                elif alias.asname:
                    found.append(f"{alias.asname} = {alias.name}")
            return None

    WithoutHetq().visit(tree)
    return found


def _source(module: str) -> str:
    """One of hetq's is read and not imported, as that could bring in a backend's SDK."""
    if module in sys.modules:
        return inspect.getsource(sys.modules[module])
    spec = find_spec(module)
    return Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""


def _used(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _unannotated(tree: ast.AST) -> ast.AST:
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return tree
