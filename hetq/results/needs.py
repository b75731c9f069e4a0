"""What a device's runtime must link and reserve for one program."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from hetq.graph.model import QParams
from hetq.results.report import picked, plain

Memory = Literal["sram", "dram", "flash"]
MEMORIES: Mapping[Memory, str] = {"sram": "SRAM", "dram": "DRAM", "flash": "flash"}

Use = Literal["arena", "scratch", "cache", "weights", "code"]
USES: Mapping[Use, str] = {
    "arena": "ExecuTorch's arena",
    "scratch": "the NPU's scratch",
    "cache": "the NPU's cache",
    "weights": "weights",
    "code": "the rest of the .pte",
}

CORE = "core"
"""Stands for the library of the operators that are part of every runtime."""


@dataclass(frozen=True, slots=True)
class Holding:
    use: Use
    memory: Memory
    nbytes: int


@dataclass(frozen=True, slots=True)
class Port:
    """An input or an output, as the `.pte` declares it."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None
    """The largest, if it is dynamic. None if it is not a tensor."""
    dim_order: tuple[int, ...] = ()
    nbytes: int = 0
    dynamic: bool = False
    qparams: QParams | None = None


@dataclass(frozen=True)
class Needs:
    backends: tuple[str, ...]
    """By the names that the runtime registers them under."""
    kernels: Mapping[str, tuple[str, ...]]
    """The operators, by the library that has them."""
    holdings: tuple[Holding, ...]
    uncounted: tuple[str, ...]
    """The targets whose delegates allocate memory of their own, and do not say how much."""
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    devices: tuple[str, ...]
    """The known devices that have all of this, and room for it."""

    @property
    def operators(self) -> tuple[str, ...]:
        """As ExecuTorch's selective build names them."""
        return tuple(sorted(name for names in self.kernels.values() for name in names))

    def bytes_for(self, use: Use) -> int:
        return sum(each.nbytes for each in self.holdings if each.use == use)

    def bytes_in(self, *memories: Memory) -> int:
        return sum(each.nbytes for each in self.holdings if each.memory in memories)

    @property
    def arena_bytes(self) -> int:
        return self.bytes_for("arena")

    @property
    def ram_bytes(self) -> int:
        return self.bytes_in("sram", "dram")

    @property
    def sram_bytes(self) -> int:
        return self.bytes_in("sram")

    def itemized(self, *memories: Memory) -> str:
        """Such as "1,024 for ExecuTorch's arena, 512 for weights"."""
        held = (each for each in self.holdings if each.memory in memories)
        return ", ".join(f"{each.nbytes:,} for {USES[each.use]}" for each in held)

    @property
    def linked(self) -> str:
        """Such as "XnnpackBackend and the portable kernels"."""
        libraries = [library for library in self.kernels if library != CORE]
        kernels = [f"the {_listed(libraries)} kernels"] if libraries else []
        return _listed([*self.backends, *kernels]) or "no backend and no kernels"

    @property
    def verdict(self) -> str:
        if not self.devices:
            return "No known device has it all."
        return f"It can run on {_listed(list(self.devices))}."

    def to_dict(self) -> dict[str, Any]:
        sums = "arena_bytes", "ram_bytes", "sram_bytes"
        memory = {
            memory: {each.use: each.nbytes for each in self.holdings if each.memory == memory}
            for memory in MEMORIES
        }
        lists = "uncounted", "inputs", "outputs", "devices"
        first = picked(self, "backends", "operators", "kernels", *sums)
        return plain(first | {"memory": memory} | picked(self, *lists))


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
