"""Knowing a backend by what its own flow leaves behind: a delegate's id, or a class's module."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from hetq.backends import Backend, Log, registry
from hetq.graph.model import Graph
from hetq.plan import Target
from hetq.upstream.formats.flatbuffer import root

Specs = Mapping[str, bytes]
"""A delegate's compile specs."""


@dataclass(frozen=True)
class Unpacked:
    """The ops in a delegate's bytes. An input or an output is named by its argument's position."""

    graph: Graph
    named_data: frozenset[str] = frozenset()
    """The keys of the weights that the program holds for it."""


def _vela_options(specs: Specs) -> dict[str, Any]:
    words = specs.get("compile_flags", b"").decode().split()
    flags = dict(word.partition("=")[::2] for word in words)
    names = {
        "--accelerator-config": "target",
        "--system-config": "system_config",
        "--memory-mode": "memory_mode",
        "--config": "config_ini",
    }
    options = {name: flags[flag] for flag, name in names.items() if flag in flags}
    return options | {"direct_drive": "--separate-io-regions" in flags}


def _hexagon_options(specs: Specs) -> dict[str, Any]:
    schema = "backends/qualcomm/serialization/qc_compiler_spec.fbs"
    return {"soc": root(memoryview(specs["qnn_compile_spec"]), schema).soc_info.soc_model}


@dataclass(frozen=True)
class Stock:
    name: str
    sdk: str
    """The package of its quantizer and its partitioner."""
    options: Callable[[Specs], dict[str, Any]] = lambda specs: {}
    unpacker: str | None = None
    """Names the function that opens its bytes."""
    listener: str | None = None
    """Names what takes the place of `logging_to`, if the adapter has a partitioner of its own."""
    simulator: str | None = None
    """Names what puts q/dq nodes back into a lowered program, if its passes fold them away."""

    def target(self, specs: Specs) -> Target:
        """Without options, if they are not ones that the adapter takes."""
        with suppress(Exception):
            options = self.options(specs)
            registry.kind_of(self.name).Options.model_validate(options)
            return Target(backend=self.name, options=options)
        return Target(backend=self.name)

    def backend(self) -> Backend:
        kind = registry.kind_of(self.name)
        return kind(kind.Options(), next(iter(kind.schemes)))

    def logging_to(self, log: Log) -> AbstractContextManager[Any]:
        return resolve_name(self.listener)(log) if self.listener else self.backend().logging_to(log)

    def unpack(self, data: memoryview) -> Unpacked | None:
        return resolve_name(self.unpacker)(data) if self.unpacker else None


_SDKS, _OWN = "executorch.backends", "hetq.backends"
BY_ID: Mapping[str, Stock] = {
    "XnnpackBackend": Stock(
        "xnnpack", f"{_SDKS}.xnnpack", unpacker=f"{_OWN}.xnnpack.unpacking:unpack"
    ),
    "TOSABackend": Stock("tosa", f"{_SDKS}.arm", unpacker=f"{_OWN}.arm.unpacking:unpack"),
    "EthosUBackend": Stock("ethos-u", f"{_SDKS}.arm", _vela_options),
    "VgfBackend": Stock("vgf", f"{_SDKS}.arm"),
    "QnnBackend": Stock(
        "qnn",
        f"{_SDKS}.qualcomm",
        _hexagon_options,
        listener=f"{_OWN}.qnn.partitioner:overhearing",
        simulator=f"{_OWN}.qnn.rounding:restore",
    ),
    "VulkanBackend": Stock("vulkan", f"{_SDKS}.vulkan"),
    "CoreMLBackend": Stock("coreml", f"{_SDKS}.apple.coreml"),
    "OpenvinoBackend": Stock("openvino", f"{_SDKS}.openvino"),
}
"""By the name that a runtime registers each under."""
BY_NAME: Mapping[str, Stock] = {each.name: each for each in BY_ID.values()}


def target_of(backend_id: str, specs: Specs) -> Target:
    """A backend that hetq does not know goes by its id."""
    known = BY_ID.get(backend_id)
    return known.target(specs) if known else Target(backend=backend_id or "unnamed")


def sdk_of(kind: type) -> str | None:
    """The package of the backend whose class this is, or derives from."""
    modules = [f"{base.__module__}." for base in kind.__mro__]
    sdks = (s.sdk for module in modules for s in BY_ID.values() if module.startswith(f"{s.sdk}."))
    return next(sdks, None)
