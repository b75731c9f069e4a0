"""A Python file that rebuilds a program without hetq, from its partition and the engine's code."""

import ast
import io
import json
import sys
from collections.abc import Iterator
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from pprint import pformat

import torch

from hetq.backends.registry import Adapter
from hetq.errors import HetqError
from hetq.export.built import Built
from hetq.export.excerpts import Name, excerpts, own_imports, renamed_module
from hetq.export.text import templates
from hetq.lowering.ports import is_exposed
from hetq.lowering.values import Region

_ROOTS: tuple[Name, ...] = (
    ("hetq.export.rebuild", "rebuild"),
    ("hetq.export.rebuild", "Target"),
    ("hetq.graph.model", "QParams"),
    ("hetq.lowering.values", "Handoff"),
    ("hetq.lowering.values", "Region"),
)
_STAND_INS = {"hetq.lowering.cache": "def key_of(*parts):\n    return repr(parts)\n"}
"""A script caches nothing, so a key need only differ from the others."""


def script(built: Built, stem: str) -> dict[str, bytes]:
    parts = built.linked.partition.parts
    adapters = {part.target: part.region.adapter for part in parts}
    roots, custom, targets = list(_ROOTS), dict[str, str](), {}
    for name, adapter in adapters.items():
        module, _, kind = adapter.source.rpartition(":")
        if module.startswith("hetq."):
            roots.append((module, kind))
            module = renamed_module(module)
        else:
            roots += _needs_of(adapter)
            if module.endswith(".py"):
                source, module = Path(module).read_text("utf-8"), f"backend_{len(custom)}"
                custom[module] = source
        targets[name] = module, kind, adapter.scheme, json.loads(adapter.options)
    regions = []
    for part, before in zip(parts, built.confirmed.partition.parts, strict=True):
        assert before.answer.lowered
        inside = not is_exposed(before.answer.lowered, part.region.handoff)
        regions.append((part.target, list(_arguments(part.region)), inside))
    names = f"{stem}.model.pt2", f"{stem}.samples.pt"
    text = templates.get_template("build.py.jinja").render(
        repr=repr,
        versions=", ".join(
            f"{name} {version(name)}" for name in ("executorch", "torch", "torchao")
        ),
        names=names,
        targets=targets,
        regions=regions,
        ends=dict(built.linked.linked.ends) if built.linked.linked else {},
        has_custom=any(not adapter.source.startswith("hetq.") for adapter in adapters.values()),
        modules={
            name: _literal(code) for name, code in (excerpts(roots, _STAND_INS) | custom).items()
        },
    )
    return {f"{stem}.py": text.encode(), **dict(zip(names, _inputs(built), strict=True))}


def _inputs(built: Built) -> Iterator[bytes]:
    try:
        torch.export.save(built.model.program, model := io.BytesIO())
    except Exception as error:
        raise HetqError(f"torch.export.save cannot write this model: {error}") from error
    yield model.getvalue()
    stash = built.engine.samples
    samples = [
        tuple(value.clone() if torch.is_tensor(value) else value for value in stash[position])
        for position in range(stash.count)
    ]
    torch.save(samples, file := io.BytesIO())
    yield file.getvalue()


def _needs_of(adapter: Adapter) -> Iterator[Name]:
    """What a custom backend's file, or its whole package, imports from hetq."""
    top = sys.modules[adapter.kind.__module__.partition(".")[0]]
    files = [file for folder in getattr(top, "__path__", ()) for file in Path(folder).rglob("*.py")]
    for file in files or [Path(top.__file__ or "")]:
        yield from own_imports(ast.parse(file.read_bytes()))


def _arguments(region: Region) -> Iterator[str]:
    for field in fields(region):
        if field.name != "adapter" and (value := getattr(region, field.name)) != field.default:
            lead = f"{field.name}="
            written = pformat(value, width=82 - len(lead), compact=True)
            yield lead + written.replace("\n", "\n" + " " * (16 + len(lead)))


def _literal(code: str) -> str:
    if not code:
        return '""'
    return repr(code) if "'''" in code else f"r'''\n{code}'''"
