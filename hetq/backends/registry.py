"""Finding backends, and making one for a target."""

import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash
from pydantic import ValidationError

from hetq.backends.contract import Backend
from hetq.errors import InputError, nearest
from hetq.plan import Plan, Target

_BUILT_IN = {
    "xnnpack": "hetq.backends.xnnpack:Xnnpack",
    "ethos-u": "hetq.backends.arm:EthosU",
    "tosa": "hetq.backends.arm:Tosa",
    "vgf": "hetq.backends.arm:Vgf",
    "openvino": "hetq.backends.openvino:OpenVino",
    "vulkan": "hetq.backends.vulkan:Vulkan",
    "coreml": "hetq.backends.coreml:CoreMl",
    "cortex-m": "hetq.backends.cortex_m:CortexM",
    "qnn": "hetq.backends.qnn:Qnn",
    "described": "hetq.backends.described:Described",
    "portable": "hetq.backends.portable:Portable",
}
PORTABLE_TARGET = Target(backend="portable")
_from_files: dict[str, str] = {}


@dataclass(frozen=True)
class BackendInfo:
    name: str
    title: str
    schemes: Mapping[str, str]
    options: Mapping[str, Any]
    """A JSON Schema."""
    runs_on: str | None
    note: str
    missing: str | None
    deployable: bool = True
    quantizes: bool = False
    """Like `compiles` and `runs`: on this machine, as it is."""
    compiles: bool = False
    runs: bool = False


@dataclass(frozen=True)
class Adapter:
    """A backend with its options and scheme, as a value that can go to a worker and into a key."""

    source: str
    """`module:Class` or `file.py:Class`."""
    version: str
    options: str
    scheme: str

    @property
    def kind(self) -> type[Backend]:
        return _load(self.source)

    def create(self) -> Backend:
        return self.kind(self.kind.Options.model_validate_json(self.options), self.scheme)


def register_file(path: str | Path) -> None:
    """Runs a Python file that the user named, and offers the backends that it defines."""
    file = Path(path).resolve()
    try:
        module = _import_file(str(file))
    except Exception as error:
        raise InputError(f"Cannot load backends from {path}: {error}") from error
    found = {
        value.name: f"{file}:{name}"
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Backend)
        if value.__module__ == module.__name__ and hasattr(value, "name")
    }
    if not found:
        raise InputError(f"{path} defines no subclass of hetq.backends.Backend with a name.")
    _from_files.update(found)


def describe() -> list[BackendInfo]:
    return [_describe(name, source) for name, source in _sources().items()]


def adapters(plan: Plan) -> dict[str, Adapter]:
    """An adapter for each target. Refuses a backend, scheme or option that does not exist."""
    made = {}
    for name, target in plan.targets.items():
        try:
            made[name] = adapter(target)
        except InputError as error:
            raise InputError(f"targets.{name} of the plan: {error}") from None
    return made


def source_of(name: str) -> str:
    """Where a backend's class is: `module:Class` or `file.py:Class`."""
    if name not in (sources := _sources()):
        raise InputError(f"unknown backend {name!r}. {nearest(name, sources)}")
    return sources[name]


def adapter(target: Target) -> Adapter:
    source = source_of(target.backend)
    kind = _load(source)
    scheme = target.quantization or next(iter(kind.schemes))
    if scheme not in kind.schemes:
        raise InputError(f"{kind.name} has no scheme {scheme!r}. {nearest(scheme, kind.schemes)}")
    try:
        options = kind.Options.model_validate(target.options)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            hint = nearest(key, kind.Options.model_fields)
            raise InputError(f"{kind.name} has no option {key!r}. {hint}") from None
        raise InputError(f"option {key} is {first['input']!r}. {first['msg']}.") from None
    return Adapter(source, _version(source), options.model_dump_json(), scheme)


def _describe(name: str, source: str) -> BackendInfo:
    try:
        kind = _load(source)
        missing = kind.missing()
        return BackendInfo(
            name,
            kind.title,
            kind.schemes,
            kind.Options.model_json_schema(),
            kind.runs_on,
            kind.note_here(),
            missing,
            kind.deployable,
            quantizes=not missing and set(kind.schemes) != {"none"},
            compiles=not missing and kind.deployable,
            runs=not missing and kind.runs_on is not None,
        )
    except Exception as error:  # one broken plug-in must not hide the others
        return BackendInfo(name, name, {}, {}, None, "", f"a repair: {error}")


def _sources() -> dict[str, str]:
    return _BUILT_IN | {name: point.value for name, point in _installed().items()} | _from_files


@cache
def _installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group="hetq.backends")}


@cache
def _load(source: str) -> type[Backend]:
    place, _, name = source.rpartition(":")
    try:
        module = _import_file(place) if place.endswith(".py") else importlib.import_module(place)
        kind = getattr(module, name)
    except Exception as error:
        raise InputError(f"the backend {source} fails to import: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise InputError(f"{source} is not a subclass of hetq.backends.Backend.")
    unset = [member for member in ("name", "title", "schemes") if not getattr(kind, member, None)]
    if unset := [*unset, *sorted(kind.__abstractmethods__)]:
        raise InputError(f"the backend {source} does not define {', '.join(unset)}.")
    return kind


@cache
def _import_file(path: str) -> ModuleType:
    name = f"hetq_backend_{xxhash.xxh3_64_hexdigest(path.encode())}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _version(source: str) -> str:
    """Changes with the adapter's files and its package's version, so no stale result is used."""
    module = sys.modules[_load(source).__module__]
    file = Path(module.__file__ or "")
    files = sorted(file.parent.glob("*.py")) if module.__package__ else [file]
    text = b"".join(map(Path.read_bytes, files))
    text += _load(source).note_here().encode()
    versions = [p.dist.version for p in _installed().values() if p.value == source and p.dist]
    return xxhash.xxh3_64_hexdigest(text) + "".join(versions)
