"""What a search for a placement is asked, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hetq.errors import InputError, nearest
from hetq.plan import Plan, Require
from hetq.results.accuracy import Accuracy, Evidence, decibels
from hetq.results.costs import Costs
from hetq.results.report import plain
from hetq.results.result import Result

Objective = Literal["time", "size", "error"]


class Goal(BaseModel):
    """A limit that is left out is the one in the plan's `require`, if it has one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    minimize: Objective = "time"
    """`error` needs `max_pte_bytes`, and the others need a floor."""
    min_sqnr_db: float | None = None
    max_kl: float | None = Field(default=None, gt=0)
    max_top1_drop: float | None = Field(default=None, ge=0, le=100)
    max_metric_drop: float | None = Field(default=None, ge=0)
    max_pte_bytes: int | None = Field(default=None, gt=0)
    max_sram_bytes: int | None = Field(default=None, gt=0)
    max_delegates: int | None = Field(default=None, ge=0)
    keep_rules: bool = True
    """Whether the ops that the user's own rules place stay where they are."""
    seconds: float = Field(default=600, gt=0)
    """After this the best plan so far is verified."""
    seed: int = 0
    """Chooses the samples that the search sees."""
    timings: Path | None = None
    """A file of this host's measurements, which is read if it is there, and then written."""

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Goal":
        try:
            return Goal.model_validate(options)
        except ValidationError as error:
            first = error.errors()[0]
            key = str(first["loc"][0])
            if first["type"] == "extra_forbidden":
                hint = nearest(key, Goal.model_fields)
                raise InputError(f"A search has no option {key!r}. {hint}") from None
            raise InputError(f"{key} is {first['input']!r}. {first['msg']}.") from None

    def require(self, plan: Plan) -> Require:
        given = self.model_dump(include=set(Require.model_fields), exclude_none=True)
        require = plan.require.model_copy(update=given)
        floors = {"min_sqnr_db", "max_kl", "max_top1_drop", "max_metric_drop", "min_agreement"}
        if self.minimize == "error":
            if require.max_pte_bytes is None:
                raise InputError("A search for the least error needs a limit on the size.")
        elif not require.model_dump(include=floors, exclude_none=True):
            raise InputError(
                "A search needs a floor: a least SQNR, a greatest KL, or a greatest drop in top-1 "
                "or your metric."
            )
        return require


@dataclass(frozen=True, slots=True)
class Block:
    """Ops that a search moves together."""

    name: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Sensitivity:
    blocks: tuple[Block, ...]
    sqnr_db: Mapping[str, tuple[float | None, ...]]
    """By target: the model's simulated SQNR with only that block there, and all else in float.

    None where the block cannot go there, or was not tried there.
    """
    samples: int


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    host_seconds: float
    """Of the work that has no figure on the device."""
    device_seconds: float
    unpriced_bytes: float
    """The traffic of work that has no figure on either clock."""
    nbytes: int
    """Of the `.pte`."""
    sqnr_db: float
    """For a language model, its KL as if that were noise: -10 log KL."""
    evidence: Evidence
    """Of the SQNR."""
    verified: bool
    """Whether it was really lowered and run. If not, its cost is predicted from its blocks'."""
    meets: bool
    kl: float | None = None

    @property
    def quality(self) -> str:
        return decibels(self.sqnr_db) if self.kl is None else f"KL {self.kl:.3f}"


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    """The cheapest that was found to meet the goal, or else the nearest."""
    result: Result
    costs: Costs | None
    held_out: Accuracy | None
    """On the samples that the search did not see, if there were enough to set some apart."""
    met: bool
    candidates: tuple[Candidate, ...]
    """Cheapest first."""
    sensitivity: Sensitivity | None
    notes: tuple[str, ...]
    minimized: Objective = "time"

    def to_dict(self) -> dict[str, Any]:
        """The plan's report, with the search's own part."""
        candidates = [
            {**vars(candidate), "plan": candidate.plan.to_dict()} for candidate in self.candidates
        ]
        return self.result.to_dict() | {
            "ok": self.met,
            "cost": self.costs and self.costs.to_dict(),
            "search": {
                "minimized": self.minimized,
                "held_out": self.held_out and self.held_out.to_dict(),
                "candidates": plain(candidates),
                "sensitivity": plain(self.sensitivity),
                "notes": list(self.notes),
            },
        }
