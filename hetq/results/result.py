"""What hetq knows about a plan: the values that the GUI, the CLI and the report all show."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hetq.graph.model import QParams
from hetq.plan import Plan
from hetq.results.accuracy import Accuracy
from hetq.results.needs import Memory, Needs
from hetq.results.report import picked, plain

State = Literal["predicted", "confirmed", "verified"]
Severity = Literal["error", "warning", "info"]
BoundaryKind = Literal["float", "direct", "requantize"]
NOT_DEPLOYABLE = "not-deployable"
"""The kind of the finding that a target is only simulated."""
NOT_ON_DEVICE = "not-on-device"
"""The kind of the finding that the plan's device lacks a target or a kernel."""

UNCALIBRATED = "no-data"
"""The kind of the finding that ranges were fixed from the example inputs, for want of data."""


@dataclass(frozen=True, slots=True)
class Placement:
    """Where one op of the user's graph was asked to run, and where it does."""

    name: str
    module: str
    op: str
    requested: str
    actual: str
    """A target's name, or `"portable"`."""
    reason: str | None = None
    """Why `actual` is not `requested`, or why part of the op is left on portable kernels."""
    confirmed: bool = False
    """Whether a real lowering said so, and not a prediction."""
    delegate: int | None = None
    """An index into `Result.delegates`."""
    qparams: QParams | None = None
    """Of the op's output, where it is quantized and they are known."""
    input_qparams: Mapping[str, QParams] = field(default_factory=dict)
    """By the name of the node or the weight that the op reads."""
    fused: bool = False
    """Whether it is a language model's attention, which always runs on a kernel of its own."""
    changes: tuple[str, ...] = ()
    """What it was rewritten as, and what was done for its accuracy."""

    @property
    def fell_back(self) -> bool:
        """Whether all or part of the op runs elsewhere than it was asked to."""
        return not self.fused and (self.actual != self.requested or bool(self.reason))


@dataclass(frozen=True, slots=True)
class Rescale:
    """Inside a delegate: `((in - input_zero) * multiplier >> shift) + output_zero`."""

    node: str
    """The user's op that it serves."""
    input_dtype: str
    output_dtype: str
    scales: tuple[float, ...]
    """One, or one for each channel."""
    multipliers: tuple[int, ...]
    shifts: tuple[int, ...]
    input_zero_point: int
    output_zero_point: int
    kind: str
    """`accumulator`, `widen`, `narrow`, `requantize`, `body-input` or `body-output`."""
    why: str


@dataclass(frozen=True, slots=True)
class Footprint:
    """What one delegate holds on the device, and in which memory."""

    weight_bytes: int
    """A part of the delegate's own bytes."""
    weight_memory: Memory
    scratch_bytes: int
    scratch_memory: Memory
    cache_bytes: int = 0
    """Of SRAM, where the scratch is elsewhere."""


@dataclass(frozen=True, slots=True)
class Estimate:
    """What a backend's compiler expects one delegate to need on the device."""

    by: str
    """The compiler's name."""
    seconds: float
    cycles: int | None = None
    sram_bytes: int | None = None
    flash_bytes: int | None = None
    """Of flash or DRAM: all memory but SRAM."""
    mhz: float | None = None
    """The clock that `seconds` assumes."""
    footprint: Footprint | None = None

    @property
    def source(self) -> str:
        return f"estimated by {self.by}" + (f" at {self.mhz:g} MHz" if self.mhz else "")


@dataclass(frozen=True, slots=True)
class Load:
    """The work of one op, at the example's size and in the types of its target."""

    op: str
    macs: int
    nbytes: int
    """Of the tensors and weights that it reads and writes."""


@dataclass(frozen=True, slots=True)
class Delegate:
    target: str
    nodes: tuple[str, ...]
    nbytes: int | None = None
    """The size of the compiled bytes and weights, once lowered."""
    rescales: tuple[Rescale, ...] = ()


@dataclass(frozen=True, slots=True)
class Boundary:
    """A tensor that passes from one region to another."""

    tensor: str
    """The ATen node that makes it."""
    source: str
    destination: str
    consumers: tuple[str, ...]
    kind: BoundaryKind
    nbytes: int
    """Per inference, at the example's size."""
    source_qparams: QParams | None = None
    destination_qparams: QParams | None = None
    converted_by: tuple[str, ...] = ()
    """Who runs the conversions, once lowered: targets, or `"portable"`. Empty if there is none."""
    added_db: float | None = None
    """The SQNR of the rounding that the boundary adds, estimated from the calibration histogram."""
    clipped: float | None = None
    """The share of values outside the destination's range, estimated in the same way."""
    quantized: tuple[bool, bool] = (False, False)
    """Whether the source and the destination work on integers, or are predicted to."""
    not_direct: str | None = None
    """Why the hand-off is not `direct`, if the plan asks for that. It can follow "because"."""


@dataclass(frozen=True, slots=True)
class Fix:
    """A change that answers a finding: apply it with `Project.edit(fix.plan)`."""

    label: str
    plan: Plan


@dataclass(frozen=True, slots=True)
class Finding:
    """Something wrong or wasteful."""

    severity: Severity
    kind: str
    nodes: tuple[str, ...]
    message: str
    source: str | None = None
    """The source line of the first node."""
    detail: str | None = None
    """The backend's own words."""
    fixes: tuple[Fix, ...] = ()
    reproducible: bool = False
    """Whether `Project.reproducer` can make a stand-alone reproducer of it."""


@dataclass(frozen=True, slots=True)
class NodeError:
    """Simulated SQNR at an op's output: from float inputs (`added`), and in the whole model."""

    added_db: float
    so_far_db: float


@dataclass(frozen=True, slots=True)
class Histogram:
    """Counts of a tensor's values in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Preview:
    """What one target would do with a selection, from the verdicts known so far."""

    taken: int
    unknown: int
    rejected: Mapping[str, str]
    """The reason, by node."""


@dataclass(frozen=True)
class Result:
    """All that is known of one plan. `to_dict()` is the report."""

    plan: Plan
    state: State
    nodes: Mapping[str, Placement]
    delegates: tuple[Delegate, ...]
    """In running order."""
    boundaries: tuple[Boundary, ...]
    findings: tuple[Finding, ...]
    """Worst first."""
    quantized_io: Mapping[str, QParams] = field(default_factory=dict)
    """The program's integer inputs and outputs, by the names that they have in the graph."""
    accuracy: Accuracy | None = None
    pte: bytes | None = field(default=None, repr=False)
    """The program, once it is verified and only if it is `ok`."""
    pte_bytes: int | None = None
    """The linked program's size, even if it fails a check."""
    needs: Needs | None = None
    """What a runtime must link and reserve, once a deployable program has been emitted."""
    ptd: bytes | None = field(default=None, repr=False)
    """The weights that go with `pte`, if the plan keeps them apart. `pte_bytes` counts them too."""

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    @property
    def deployable(self) -> bool:
        """False if a target is only simulated. There is then no `pte`."""
        return all(finding.kind != NOT_DEPLOYABLE for finding in self.findings)

    @property
    def withheld(self) -> Finding | None:
        """Why there is no `pte`, even if the plan passes."""
        kinds = (NOT_DEPLOYABLE, UNCALIBRATED)
        return next((finding for finding in self.findings if finding.kind in kinds), None)

    @property
    def obstacle(self) -> Finding:
        """For a result without a `pte`: its worst error, or else why the program is withheld."""
        return self.withheld if self.ok and self.withheld else self.findings[0]

    def to_dict(self) -> dict[str, Any]:
        node = "name", "module", "op", "requested", "actual", "reason", "delegate", "qparams"
        boundary = {
            "from": "source",
            "to": "destination",
            "bytes": "nbytes",
            "from_qparams": "source_qparams",
            "to_qparams": "destination_qparams",
            "estimated_added_db": "added_db",
            "estimated_clipped": "clipped",
        }
        report = {
            "version": 1,
            **picked(self, "ok", "state"),
            "plan": self.plan.to_dict(),
            "nodes": [picked(each, *node, "changes") for each in self.nodes.values()],
            "delegates": [
                picked(each, "target", "nodes", "rescales", bytes="nbytes")
                for each in self.delegates
            ],
            "boundaries": [
                picked(each, "tensor", "kind", "converted_by", **boundary)
                for each in self.boundaries
            ],
            "quantized_io": dict(self.quantized_io),
            "accuracy": self.accuracy and self.accuracy.to_dict(),
            "findings": [
                picked(each, "severity", "kind", "nodes", "message", "source", "detail")
                | {"fixes": [fix.label for fix in each.fixes]}
                for each in self.findings
            ],
            "pte_bytes": self.pte_bytes,
            "needs": self.needs and self.needs.to_dict(),
        }
        return plain(report)


@dataclass(frozen=True, slots=True)
class Progress:
    """One step of long work."""

    stage: Literal[
        "calibrating",
        "probing",
        "lowering",
        "narrowing",
        "linking",
        "verifying",
        "running",
        "timing",
        "surveying",
        "quantizing",
        "simulating",
        "searching",
    ]
    done: int
    total: int
    result: Result | None = None
    """While lowering: the prediction, with the regions that have landed marked as confirmed."""
    accuracy: Accuracy | None = None
    """While verifying: that of the samples which have run so far."""
