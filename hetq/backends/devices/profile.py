"""The schema of a profile."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from hetq.errors import nearest
from hetq.plan import PORTABLE, Target

_STRICT = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Memories(BaseModel):
    """What is left out is not checked."""

    model_config = _STRICT

    sram_bytes: int | None = Field(default=None, ge=0)
    dram_bytes: int | None = Field(default=None, ge=0)
    flash_bytes: int | None = Field(default=None, ge=0)


class Profile(BaseModel):
    model_config = _STRICT

    title: str = Field(min_length=1)
    summary: str = ""
    family: Literal["computer", "phone", "embedded"] = "embedded"
    source: str = Field(min_length=1)
    """Where its facts and figures come from."""
    backends: dict[str, dict[str, JsonValue]]
    """Each with the options that the hardware fixes. A list gives choices, the usual one first."""
    kernels: tuple[str, ...] = ("portable", "quantized")
    """The kernel libraries that its runtime can link, or single operators."""
    targets: dict[str, Target] = Field(min_length=1)
    """What picking the device puts in a plan."""
    default: str
    memory: Memories = Memories()
    etdump_mhz: float | None = Field(default=None, gt=0)
    """The rate of the ticks in its ETDumps."""
    native_fp16: bool = True
    """Whether its CPU sums 16-bit floats in 16 bits, as Armv8.2 and later do."""

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        if self.default not in self.targets:
            hint = nearest(self.default, self.targets)
            raise ValueError(f"default: unknown target {self.default!r}. {hint}")
        for name, target in self.targets.items():
            if not self.has(target.backend):
                raise ValueError(f"targets.{name}: {target.backend!r} is not among the backends")
        for backend, options in self.backends.items():
            if empty := next((key for key, value in options.items() if value == []), None):
                raise ValueError(f"backends.{backend}.{empty}: give at least one choice")
        return self

    def has(self, backend: str) -> bool:
        return backend == PORTABLE or backend in self.backends

    def choices(self, backend: str) -> dict[str, list[Any]]:
        """The values that the hardware allows, by option."""
        fixed = self.backends.get(backend, {})
        return {key: value if isinstance(value, list) else [value] for key, value in fixed.items()}

    def options(self, backend: str) -> dict[str, Any]:
        """For a target that leaves them out: the usual choices, and those of its first target."""
        first = next((t.options for t in self.targets.values() if t.backend == backend), {})
        return {key: values[0] for key, values in self.choices(backend).items()} | first
