"""The rules of the package's layout that import-linter cannot hold."""

import ast
import re
from pathlib import Path

import hetq
from hetq.backends import registry

PACKAGE = Path(hetq.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
PRIVATE = re.compile(r"\._(?!_)")


def outside(*folders):
    for file in FILES:
        if (name := file.relative_to(PACKAGE)).parts[0] not in folders:
            yield from ((str(name), node) for node in ast.walk(ast.parse(file.read_text("utf-8"))))


def test_no_folder_has_over_16_modules():
    folders = [file.parent for file in FILES]
    assert {folder.name for folder in folders if folders.count(folder) > 16} == set()


def test_no_backend_is_named_outside_its_folder():
    names = {info.name for info in registry.describe()} - {"portable"}
    strings = ((file, getattr(node, "value", None)) for file, node in outside("backends"))
    assert [(f, text) for f, text in strings if isinstance(text, str) and text in names] == []


def test_private_upstream_names_are_used_only_in_upstream():
    def private(node):
        if isinstance(node, ast.ImportFrom) and not node.module.startswith(("hetq", "__")):
            return any(PRIVATE.search(f"{node.module}.{each.name}") for each in node.names)
        if isinstance(node, ast.Attribute) and PRIVATE.match(f".{node.attr}"):
            own = ast.unparse(node.value) in ("self", "other", "inner", "cls", "os")
            return not own and node.attr not in ("_replace", "_asdict", "_fields")
        return False

    assert [(f, ast.unparse(node)) for f, node in outside("upstream") if private(node)] == []
