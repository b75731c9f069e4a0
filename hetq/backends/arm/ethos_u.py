"""Arm's Ethos-U NPUs, for which Vela compiles TOSA."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Final, Literal

from pydantic import Field, ValidationInfo, field_validator

from hetq.backends import Call, WideningOptions
from hetq.backends.arm import SDK, ArmBackend, vela
from hetq.backends.contract.deploying import Deploying

_USUAL: Final = "ethos-u85-256"
_DIRECT_DRIVE = ("--separate-io-regions", "--cop-format=COP2")
_SECTIONS = {"system_config": "System_Config", "memory_mode": "Memory_Mode"}


class EthosUOptions(WideningOptions):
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
    ] = _USUAL
    """The NPU and its number of MAC units."""
    config_ini: str | None = None
    """The path of a Vela configuration file. Left out, Vela's own Arm/vela.ini."""
    system_config: str | None = Field(
        None,
        examples=["Ethos_U55_High_End_Embedded", "Ethos_U65_High_End", "Ethos_U85_SYS_DRAM_Mid"],
    )
    """The clock and memories in that file. Left out, the device's, or ExecuTorch's default."""
    memory_mode: str | None = Field(
        None, examples=["Sram_Only", "Shared_Sram", "Dedicated_Sram_384KB", "Dedicated_Sram_512KB"]
    )
    """Where weights and tensors lie. Left out, the device's, or ExecuTorch's default."""
    extra_flags: tuple[str, ...] = ()
    """More of Vela's flags, such as --optimise Size."""
    direct_drive: bool = False
    """Compiles for the Linux driver. Left out, a U85 beside XNNPACK does."""

    @field_validator("config_ini")
    @classmethod
    def _is_a_file(cls, path: str | None) -> str | None:
        return None if path in (None, vela.OWN_CONFIG) else vela.checked_file(path or "")

    @field_validator("system_config", "memory_mode")
    @classmethod
    def _is_in_the_file(cls, name: str | None, info: ValidationInfo) -> str | None:
        vela.check_section(_SECTIONS[info.field_name or ""], name, info.data.get("config_ini"))
        return name

    @field_validator("extra_flags", mode="before")
    @classmethod
    def _are_safe(cls, flags: Any) -> Any:
        words = [flags] if isinstance(flags, str) else flags
        text = isinstance(words, list | tuple) and all(isinstance(word, str) for word in words)
        return vela.checked_flags(words) if text else flags


class EthosU(ArmBackend, Deploying):
    name = "ethos-u"
    title = "Arm Ethos-U"
    Options = EthosUOptions
    packages = ("ethos-u-vela",)
    runs_its_own_bytes = False
    note = (
        "The .pte runs on an Ethos-U device, not on this host. "
        "Accuracy comes from the TOSA that Vela compiled, on Arm's reference model."
    )

    @classmethod
    def implied(
        cls, options: Mapping[str, Any], beside: Collection[str], dynamic: bool
    ) -> Mapping[str, Any]:
        """XNNPACK needs a Cortex-A, where the Linux driver takes only this form of stream."""
        is_u85 = str(options.get("target", _USUAL)).startswith("ethos-u85")
        return {"direct_drive": True} if is_u85 and "xnnpack" in beside else {}

    @classmethod
    def files(cls, options: Any) -> Sequence[Path]:
        return [Path(options.config_ini)] if options.config_ini else []

    def compile_spec(self) -> Call:
        options = self.options
        given = {
            "system_config": options.system_config,
            "config_ini": options.config_ini,
            "extra_flags": [*options.extra_flags, *_DIRECT_DRIVE * options.direct_drive],
        }
        settings = {"memory_mode": options.memory_mode} | {k: v for k, v in given.items() if v}
        return Call(f"{SDK}.ethosu:EthosUCompileSpec", (options.target,), settings)

    def recipe(self) -> Call:
        return Call(f"{SDK}.ethosu:EthosUPartitioner", (self.compile_spec(),))
