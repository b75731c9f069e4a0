"""Arm's Ethos-U NPUs, for which Vela compiles TOSA."""

from typing import Literal

from hetq.backends import Call, StaticOptions
from hetq.backends.arm import SDK, ArmBackend


class EthosUOptions(StaticOptions):
    target: Literal[
        "ethos-u55-32",
        "ethos-u55-64",
        "ethos-u55-128",
        "ethos-u55-256",
        "ethos-u65-256",
        "ethos-u65-512",
        "ethos-u85-128",
        "ethos-u85-256",
        "ethos-u85-512",
        "ethos-u85-1024",
        "ethos-u85-2048",
    ] = "ethos-u85-256"
    """The NPU and its number of MAC units."""
    memory_mode: (
        Literal["Sram_Only", "Shared_Sram", "Dedicated_Sram_384KB", "Dedicated_Sram_512KB"] | None
    ) = None
    """Vela's memory mode. Left out, ExecuTorch's default for the NPU."""


class EthosU(ArmBackend):
    name = "ethos-u"
    title = "Arm Ethos-U"
    Options = EthosUOptions
    packages = ("ethos-u-vela",)
    runs_its_own_bytes = False
    note = (
        "The .pte runs on an Ethos-U device, not on this host. "
        "Accuracy comes from the TOSA that Vela compiled, on Arm's reference model."
    )

    def compile_spec(self) -> Call:
        memory = {"memory_mode": self.options.memory_mode}
        return Call(f"{SDK}.ethosu:EthosUCompileSpec", (self.options.target,), memory)

    def recipe(self) -> Call:
        return Call(f"{SDK}.ethosu:EthosUPartitioner", (self.compile_spec(),))
