"""The plan's schema."""

import json
import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator, model_validator

from hetq.errors import InputError, nearest

PORTABLE = "portable"
"""Where an op runs when no target takes it: ExecuTorch's own CPU kernels."""


HandoffMode = Literal["auto", "direct", "requantize", "float"]


class _Strict(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
    )


class Speed(_Strict):
    """The user's own figures for a processor."""

    gmacs_per_s: float = Field(gt=0)
    """Billions of multiply-accumulates a second."""
    gb_per_s: float | None = Field(default=None, gt=0)
    """Its memory's bandwidth. Left out, only multiply-accumulates take time."""
    call_us: float = Field(default=0, ge=0)
    """Microseconds that each call of a delegate or a kernel adds."""

    def seconds(self, ops: Iterable[tuple[int, int]]) -> float:
        """Of one call. An op's MACs and bytes overlap, so it takes the longer of the two."""
        rate, bandwidth = self.gmacs_per_s, self.gb_per_s or math.inf
        return self.call_us / 1e6 + sum(max(m / rate, n / bandwidth) for m, n in ops) / 1e9


class Transfers(_Strict):
    """What a tensor costs as it enters or leaves an NPU. With neither figure, nothing."""

    gb_per_s: float | None = Field(default=None, gt=0)
    call_us: float = Field(default=0, ge=0)

    def seconds(self, nbytes: int) -> float:
        return self.call_us / 1e6 + nbytes / (self.gb_per_s or math.inf) / 1e9


class Device(_Strict):
    """Which device it is, and what its CPU and transfers cost. What is left out is unknown."""

    profile: str | None = Field(default=None, min_length=1)
    """A name that `hetq devices` lists, or the path of a `.json` profile."""
    cpu: Speed | None = None
    cpu_times_host: float | None = Field(default=None, gt=0)
    """In place of `cpu`: it takes this many times as long as one core of this host."""
    transfers: Transfers | None = None

    @model_validator(mode="after")
    def _one_cpu(self) -> Self:
        if self.cpu and self.cpu_times_host:
            raise ValueError("give cpu or cpu_times_host, not both")
        return self


class Target(_Strict):
    """A backend with options and a quantization scheme."""

    backend: str
    options: dict[str, JsonValue] = {}
    quantization: str | None = None
    """One of the backend's schemes. Left out, its first."""
    speed: Speed | None = None
    """Its cost on the device, in place of any estimate by its backend."""

    @field_validator("backend", "quantization")
    @classmethod
    def _lower_case(cls, name: str | None) -> str | None:
        return name and name.strip().lower()


class Rule(_Strict):
    """Puts on `target` the ops that match every kind of selector that is given."""

    target: str
    methods: tuple[str, ...] = ()
    """Names of the model's methods, such as `prefill`."""
    modules: tuple[str, ...] = ()
    """Module paths, with all below them, or globs."""
    nodes: tuple[str, ...] = ()
    """ATen node names."""
    ops: tuple[str, ...] = ()
    """Operator names: `conv2d`, `aten.conv2d` or `aten.conv2d.default`."""
    auto: bool = False
    """Written by a search, so the next may replace it. It keeps all other rules."""

    @model_validator(mode="after")
    def _selects(self) -> Self:
        if not (self.methods or self.modules or self.nodes or self.ops):
            raise ValueError("a rule needs modules, nodes or ops, or else methods")
        return self


class Require(_Strict):
    """What a build must meet."""

    min_sqnr_db: float | None = None
    """The least SQNR of any output, against the float model."""
    max_kl: float | None = Field(default=None, ge=0)
    """For a language model: the mean KL divergence of its next token from the float model's."""
    max_top1_drop: float | None = Field(default=None, ge=0, le=100)
    """In percentage points below the float model's top-1 accuracy. It needs labels."""
    max_metric_drop: float | None = Field(default=None, ge=0)
    """In the units of the user's own metric, which the command line or Python must give."""
    min_agreement: float | None = Field(default=None, ge=0, le=1)
    """The least share of integers, bools and top-1 classes that match the float model's."""
    max_delegates: int | None = Field(default=None, ge=0)
    max_pte_bytes: int | None = Field(default=None, gt=0)
    max_sram_bytes: int | None = Field(default=None, gt=0)
    """Of all that must lie in SRAM: arena, scratch and cache, and the `.pte` if it is there."""
    max_ram_bytes: int | None = Field(default=None, gt=0)
    """The same for SRAM and DRAM together."""
    no_fallback: tuple[str, ...] = ()
    """Targets that must run the whole of every op that is placed on them."""


class Plan(_Strict):
    """Targets, plus rules that put ops on them. The last matching rule wins."""

    schema_uri: str | None = Field(default=None, alias="$schema")
    """For editors. hetq keeps it, and never reads what it names."""
    version: Literal[1] = 1
    targets: dict[str, Target] = Field(min_length=1)
    default: str
    """The target of ops that no rule matches, and of ops that their own target rejects."""
    rules: tuple[Rule, ...] = ()
    handoff: HandoffMode = "auto"
    """How tensors pass between regions. `auto` takes the cheapest way that loses nothing."""
    boundaries: dict[str, HandoffMode] = {}
    """The hand-off of single tensors, by the ATen node that makes each."""
    quantized_io: bool = False
    """Whether the program itself takes and returns integers, where its first and last ops do."""
    rewrites: bool = True
    """Whether an op may be put in another form, so that its target takes more of it."""
    external_weights: bool = False
    """Whether the weights go in a `.ptd` file beside the `.pte`."""
    feedback: dict[str, Annotated[int, Field(ge=0)]] = {}
    """By input, the position of the output that a caller feeds back into it. They share a grid."""
    device: Device = Device()
    require: Require = Require()
    pins: dict[str, str] = {}
    """Written by hetq: what each named node was, so that no other op can pass for it."""

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        if "" in self.targets:
            raise ValueError("a target needs a name")
        if PORTABLE in self.targets and self.targets[PORTABLE].backend != PORTABLE:
            raise ValueError(f"the target name {PORTABLE!r} is kept for the portable backend")
        uses = {f"rules[{index}]": rule.target for index, rule in enumerate(self.rules)}
        uses |= {f"require.no_fallback[{n}]": t for n, t in enumerate(self.require.no_fallback)}
        for place, name in {"default": self.default, **uses}.items():
            if name not in self.targets:
                raise ValueError(f"{place}: unknown target {name!r}. {nearest(name, self.targets)}")
        return self

    @property
    def named_nodes(self) -> set[str]:
        return {name for rule in self.rules for name in rule.nodes}.union(self.boundaries)

    def target(self, name: str) -> Target:
        if name not in self.targets:
            raise InputError(f"Unknown target {name!r}. {nearest(name, self.targets)}")
        return self.targets[name]

    def to_dict(self) -> dict[str, Any]:
        return {"version": self.version, **self.model_dump(mode="json", exclude_defaults=True)}

    def to_json(self) -> str:
        """One target or rule on each line, so that an edit is a one-line diff."""

        def compact(value: Any) -> str:
            return json.dumps(value, ensure_ascii=False)

        def section(key: str, value: Any) -> str:
            if key in ("targets", "boundaries", "pins"):
                lines = [f"    {compact(name)}: {compact(entry)}" for name, entry in value.items()]
                return "{\n" + ",\n".join(lines) + "\n  }"
            if key == "rules":
                return "[\n" + ",\n".join(f"    {compact(rule)}" for rule in value) + "\n  ]"
            return compact(value)

        sections = [f'  "{key}": {section(key, value)}' for key, value in self.to_dict().items()]
        return "{\n" + ",\n".join(sections) + "\n}\n"


def json_schema() -> str:
    """The contents of docs/plan.schema.json."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | Plan.model_json_schema(), indent=2) + "\n"
