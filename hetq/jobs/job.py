"""What a job is, and on whose behalf it runs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Literal

import xxhash

from hetq.errors import HetqError


class WorkerLost(Exception):
    """The job's process died, or was killed for taking too long."""

    def __init__(self, kind: Literal["crashed", "killed", "hung"], how: str, output: str) -> None:
        super().__init__(kind, how, output)
        self.kind, self.how, self.output = kind, how, output


class Job:
    """A frozen dataclass that a worker calls. Its `repr` says all that its outcome depends on.

    So a field that is large, and follows from the others, is declared with `repr=False`.
    """

    cached: ClassVar[bool] = False
    stays_here: ClassVar[bool] = False
    """Whether its outcome is about this machine, so that no cluster may run it."""

    def __call__(self) -> Any:
        raise NotImplementedError

    @property
    def key(self) -> str:
        return key_of(self)

    @property
    def timeout(self) -> float | None:
        """Seconds after which it counts as hung."""
        return None

    def keeps(self, outcome: Any) -> bool:
        """Whether the outcome goes in the cache. A failure never does: its cause may be mended."""
        return self.cached

    def if_lost(self, lost: WorkerLost, stage: str) -> Any:
        """The outcome if its worker is lost."""
        raise HetqError(f"A worker {lost.how} while {stage}. {lost.output}".strip())


@dataclass(frozen=True, eq=False)
class Work:
    """On whose behalf jobs run."""

    current: Callable[[], bool] = lambda: True
    """False once the plan or the data has changed."""
    report: Callable[[Any, int, int], None] = lambda stage, done, total: None
    """Takes the stage, and how many of how many jobs are done."""
    so_far: Callable[[int, int, Any], None] | None = None
    """Takes how many of how many samples have run, and the accuracy on those."""
    can_wait: bool = False
    """Whether nobody waits for it, so that it gives way to other work."""


ALWAYS = Work()
"""The owner of jobs that serve every plan."""


def key_of(*parts: object) -> str:
    """A hash of values whose `repr` says all about them, and of the software's versions."""
    return xxhash.xxh3_128_hexdigest(repr((software(), parts)).encode())


@cache
def software() -> str:
    """A hash of hetq's source and its libraries' versions. A backend's own are in its adapter's."""
    libraries = [version(name) for name in ("torch", "torchao", "executorch", "numpy")]
    digest = xxhash.xxh3_128(repr((sys.version_info[:2], libraries)).encode())
    package = Path(__file__).parents[1]
    for file in sorted(package.rglob("*.py")):
        if file.relative_to(package).parts[0] != "ui":
            digest.update(file.read_bytes())
    return digest.hexdigest()
