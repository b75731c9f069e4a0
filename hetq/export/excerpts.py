"""The parts of hetq's own source that some names need, cut out with their comments."""

import ast
import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

PACKAGE = "engine"
"""What the package is called in an excerpt."""
Name = tuple[str, str | None]
"""A module, and one of its top-level names, or None for the module alone."""

_ROOT = Path(__file__).parents[2]
_OWN_IMPORT = re.compile(r"^([ \t]*(?:from|import) )hetq\b", re.MULTILINE)
_FUTURE = "from __future__ import annotations"


def excerpts(roots: Iterable[Name], stand_ins: Mapping[str, str]) -> dict[str, str]:
    """Source by module, under `PACKAGE`. A module in `stand_ins` has that source instead."""
    modules: dict[str, _Module] = {}
    pending = list(roots)
    while pending:
        name, member = pending.pop()
        if (
            member
            and _file(f"{name}.{member}")
            and not _load(modules, name, stand_ins).defines(member)
        ):
            name, member = f"{name}.{member}", None
        if "." in name and (parent := name.rpartition(".")[0]) not in modules:
            pending.append((parent, None))
        pending += _load(modules, name, stand_ins).keep(member)
    return {renamed_module(name): modules[name].text() for name in sorted(modules)}


def renamed_module(name: str) -> str:
    return PACKAGE + name.removeprefix("hetq")


def own_imports(tree: ast.AST) -> Iterator[Name]:
    """All that the code takes from hetq, in functions too, and as `module.name`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and is_own(node.module):
            for alias in node.names:
                yield from _taken(node.module or "", alias, tree)


def _taken(module: str, alias: ast.alias, user: ast.AST) -> Iterator[Name]:
    yield module, alias.name
    if _file(inner := f"{module}.{alias.name}"):
        for node in ast.walk(user):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == bound(alias):
                yield inner, node.attr


def _load(modules: dict[str, "_Module"], name: str, stand_ins: Mapping[str, str]) -> "_Module":
    if name not in modules:
        file = _file(name)
        modules[name] = _Module(stand_ins.get(name) or (file.read_text("utf-8") if file else ""))
    return modules[name]


class _Module:
    def __init__(self, source: str) -> None:
        self._source = source
        self._tree = ast.parse(source)
        self._names: set[str] = set()
        self._kept: set[ast.stmt] = set()

    def defines(self, name: str) -> bool:
        return any(name in defined(statement) for statement in self._tree.body)

    def keep(self, name: str | None) -> Iterator[Name]:
        """Keeps a name and what it uses here. Yields what it uses of other modules."""
        if name is None or name in self._names:
            return
        self._names.add(name)
        for statement in self._tree.body:
            if name not in defined(statement):
                continue
            self._kept.add(statement)
            if isinstance(statement, ast.ImportFrom) and is_own(statement.module):
                alias = next(each for each in statement.names if bound(each) == name)
                yield from _taken(statement.module or "", alias, self._tree)
            elif not isinstance(statement, (ast.Import, ast.ImportFrom)):
                yield from own_imports(statement)
                for used in _evaluated(statement):
                    yield from self.keep(used)

    def text(self) -> str:
        lines, parts = self._source.splitlines(), []
        for statement in self._tree.body:
            if isinstance(statement, ast.ImportFrom) and statement in self._kept:
                narrowed = copy.copy(statement)
                narrowed.names = [each for each in statement.names if bound(each) in self._names]
                parts.append(ast.unparse(narrowed))
            elif statement in self._kept or self._is_for_effect(statement):
                first = min(
                    n.lineno for n in [statement, *getattr(statement, "decorator_list", ())]
                )
                gap = "\n\n" if isinstance(statement, (ast.FunctionDef, ast.ClassDef)) else ""
                parts.append(gap + "\n".join(lines[first - 1 : statement.end_lineno]))
        if not parts:
            return ""
        summary = ast.get_docstring(self._tree)
        head = [f'"""{summary}"""\n'] if summary else []
        return _OWN_IMPORT.sub(rf"\1{PACKAGE}", "\n".join([*head, _FUTURE, "", *parts])) + "\n"

    def _is_for_effect(self, statement: ast.stmt) -> bool:
        """Such as an import that registers kernels, and whose name nothing uses."""
        if not self._kept or not isinstance(statement, ast.Import):
            return False
        foreign = not any(is_own(alias.name) for alias in statement.names)
        names = {node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name)}
        return foreign and names.isdisjoint(defined(statement))


def defined(statement: ast.stmt) -> set[str]:
    """The names that a top-level statement binds."""
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return set(map(bound, statement.names))
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    if isinstance(statement, ast.Assign):
        return {name for target in statement.targets for name in _evaluated(target)}
    return set(_evaluated(statement.target)) if isinstance(statement, ast.AnnAssign) else set()


def _evaluated(node: ast.AST) -> Iterator[str]:
    """The names outside annotations, which stay text. `dataclass` looks for `ClassVar` in them."""
    if isinstance(node, ast.Name):
        yield node.id
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                annotation = field in ("annotation", "returns")
                yield from (n for n in _evaluated(child) if not annotation or n == "ClassVar")


def bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def is_own(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "hetq"


def _file(module: str) -> Path | None:
    path = _ROOT.joinpath(*module.split("."))
    # By the folder's listing, since a file system may take the class `Plan` for `plan.py`.
    if not path.parent.is_dir() or path.name not in {each.stem for each in path.parent.iterdir()}:
        return None
    return next((f for f in (path / "__init__.py", path.with_suffix(".py")) if f.is_file()), None)
