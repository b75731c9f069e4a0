"""Finding backends, and making one for a target."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, version
from pathlib import Path
from typing import Any

import xxhash
from pydantic import ValidationError

from hetq.backends import Backend, Scheme
from hetq.backends.contract.deploying import deploying
from hetq.backends.devices import Profile, load_profile
from hetq.errors import InputError, nearest
from hetq.jobs.modules import import_file, neighbours
from hetq.plan import Plan, Target

_BUILT_IN = {
    "xnnpack": "hetq.backends.xnnpack:Xnnpack",
    "ethos-u": "hetq.backends.arm.ethos_u:EthosU",
    "tosa": "hetq.backends.arm:Tosa",
    "vgf": "hetq.backends.arm.vgf:Vgf",
    "openvino": "hetq.backends.openvino:OpenVino",
    "vulkan": "hetq.backends.vulkan:Vulkan",
    "coreml": "hetq.backends.coreml:CoreMl",
    "cortex-m": "hetq.backends.cortex_m:CortexM",
    "qnn": "hetq.backends.qnn:Qnn",
    "described": "hetq.backends.described:Described",
    "portable": "hetq.backends.portable:Portable",
}
PORTABLE_TARGET = Target(backend="portable")
FLOAT_TARGET = Target(backend="xnnpack", quantization="none")
"""Where an op goes to stay in float."""
STARTER_PLAN = Plan(
    targets={
        "npu_a": Target(
            backend="ethos-u", options={"target": "ethos-u85-256"}, quantization="int8"
        ),
        "npu_b": Target(backend="tosa", quantization="int8"),
        "cpu": Target(backend="xnnpack", quantization="int8"),
        "cpu_float": FLOAT_TARGET,
    },
    default="cpu",
)
"""The plan of a model that is opened without one."""
LANGUAGE_PLAN = Plan(
    targets={
        "cpu": Target(backend="xnnpack", quantization="int4-grouped"),
        "cpu_8bit": Target(backend="xnnpack", quantization="int8-dynamic"),
        "cpu_float": FLOAT_TARGET,
    },
    default="cpu",
)
"""The same for a language model."""
_from_files: dict[str, str] = {}


@dataclass(frozen=True)
class BackendInfo:
    name: str
    title: str
    schemes: Mapping[str, str]
    """The description of each."""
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
    rewrites: bool = True
    """Whether hetq may give it an op in another form."""
    guarded: bool = True
    widens: bool = False
    """Whether an op that 8 bits would wreck gets 16, and stays."""

    @property
    def kind(self) -> type[Backend]:
        return _load(self.source)

    @property
    def numerics(self) -> Scheme:
        """What its scheme does, with its options."""
        return self.create().numerics

    @property
    def fits_outliers(self) -> bool:
        """Whether its 16-bit masks and norms are rewritten to fit their grids."""
        return self.rewrites and self.kind.takes_outliers

    @property
    def wide_type(self) -> str | None:
        """What holds its backend's 16-bit activations."""
        schemes = map(self.kind.scheme_named, self.kind.schemes)
        return next((scheme.static_type for scheme in schemes if scheme.is_wide), None)

    def create(self) -> Backend:
        return self.kind(self.kind.Options.model_validate_json(self.options), self.scheme)


def has_files() -> bool:
    return bool(_from_files)


def register_file(path: str | Path) -> None:
    """Runs a Python file that the user named, and offers the backends that it defines."""
    file = Path(path).resolve()
    try:
        _check_neighbours(file)
        module = import_file(str(file))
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


def _check_neighbours(file: Path) -> None:
    """A process has one module of each name, so one adapter would run the other's code."""
    own = neighbours(file)
    for other in {Path(source.rpartition(":")[0]) for source in _from_files.values()}:
        if other.parent != file.parent and (shared := own.keys() & neighbours(other).keys()):
            raise ImportError(f"it and {other} each have a module {min(shared)}. Rename one.")


def describe() -> list[BackendInfo]:
    return [_describe(name, source) for name, source in _sources().items()]


def adapters(plan: Plan) -> dict[str, Adapter]:
    """An adapter for each target. Refuses a backend, scheme or option that does not exist."""
    made = {}
    for name, target in fitted(plan).targets.items():
        with _in_plan(f"targets.{name}"):
            made[name] = adapter(target, plan.rewrites)
    return made


def fitted(plan: Plan, dynamic: bool = False) -> Plan:
    """The plan with the options that its device, its other backends and dynamic sizes imply."""
    profile, targets = profile_of(plan), {}
    named = {plan.default, *(rule.target for rule in plan.rules)}
    beside = {target.backend for name, target in plan.targets.items() if name in named}
    for name, target in plan.targets.items():
        with _in_plan(f"targets.{name}"):
            role = deploying(kind_of(target.backend))
        options = (profile.options(target.backend) if profile else {}) | target.options
        options = {**role.implied(options, beside, dynamic), **options}
        targets[name] = target.model_copy(update={"options": options})
    return plan.model_copy(update={"targets": targets})


def profile_of(plan: Plan) -> Profile | None:
    with _in_plan("device.profile"):
        return load_profile(plan.device.profile) if plan.device.profile else None


@contextmanager
def _in_plan(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place} of the plan: {error}") from None


def kind_of(backend: str) -> type[Backend]:
    return _load(source_of(backend))


def source_of(name: str) -> str:
    """Where a backend's class is: `module:Class` or `file.py:Class`."""
    if name not in (sources := _sources()):
        raise InputError(f"unknown backend {name!r}. {nearest(name, sources)}")
    return sources[name]


def adapter(target: Target, rewrites: bool = True) -> Adapter:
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
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"option {key} is {first['input']!r}. {problem}.") from None
    named = (xxhash.xxh3_64_hexdigest(f.read_bytes()) for f in deploying(kind).files(options))
    own, guarded = "".join([_version(source), *named]), getattr(options, "guards", True)
    widens = rewrites and getattr(options, "widen", False) and kind.scheme_named(scheme).is_narrow
    return Adapter(source, own, options.model_dump_json(), scheme, rewrites, guarded, widens)


def widened(target: Target) -> Target | None:
    """The target with 16-bit activations and its finest weights. None if there is no other."""
    current = adapter(target)
    schemes = {name: current.kind.scheme_named(name) for name in current.kind.schemes}
    # A scheme that is only a description can still tell by this name.
    bits = {"a16w8": 8} if "a16w8" in schemes else {}
    bits |= {n: s.weight_bits or bits.get(n, 0) for n, s in schemes.items() if s.is_wide}
    best = max(bits, key=bits.__getitem__, default=current.scheme)
    return None if best == current.scheme else target.model_copy(update={"quantization": best})


def _describe(name: str, source: str) -> BackendInfo:
    try:
        kind = _load(source)
        missing = kind.missing()
        return BackendInfo(
            name,
            kind.title,
            {name: kind.scheme_named(name).description for name in kind.schemes},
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
        module = import_file(place) if place.endswith(".py") else importlib.import_module(place)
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
def files_of(source: str) -> tuple[Path, ...]:
    """An adapter's own code: its package's folder, or its file and what it imports beside it."""
    module = sys.modules[_load(source).__module__]
    file = Path(module.__file__ or "")
    if module.__package__:
        return tuple(sorted(file.parent.rglob("*.py")))
    if not source.rpartition(":")[0].endswith(".py"):
        return (file,)  # beside an installed module are all other libraries
    return file, *(each for files in neighbours(file).values() for each in files)


@cache
def _version(source: str) -> str:
    """Changes with the adapter's files and its packages' versions, so no stale result is used."""
    kind = _load(source)
    versions = [p.dist.version for p in _installed().values() if p.value == source and p.dist]
    for name in sorted({name for base in kind.__mro__ for name in vars(base).get("packages", ())}):
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    code = b"".join(map(Path.read_bytes, files_of(source)))
    return xxhash.xxh3_64_hexdigest(code + repr((versions, kind.note_here())).encode())
