"""Jobs in flight: each is started once, and stopped as soon as nobody wants it."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any

from hetq.errors import HetqError, Superseded
from hetq.jobs.job import WorkerLost


@dataclass(frozen=True, eq=False)
class Work:
    """On whose behalf jobs run."""

    current: Callable[[], bool] = lambda: True
    """False once the plan or the data has changed."""
    report: Callable[[Any, int, int], None] = lambda stage, done, total: None
    """Takes the stage, and how many of how many jobs are done."""


ALWAYS = Work()
"""The owner of jobs that serve every plan."""


@dataclass(eq=False)
class Flight:
    future: Future[Any]
    background: bool
    owners: set[Work] = field(default_factory=set)
    landed: bool = False
    outcome: Any = None
    """The job's result, or the `WorkerLost`."""
    error: BaseException | None = None


class Scheduler:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._changed = threading.Condition()
        self._flights: dict[str, Flight] = {}

    def start(
        self,
        key: str,
        job: Callable[[], Any],
        owner: Work,
        on_landing: Callable[[Any], Any] = lambda outcome: outcome,
    ) -> Flight:
        """Joins the flight with this key if there is one. `on_landing` may change the outcome."""
        background = getattr(job, "background", False)
        with self._changed:
            flight = self._flights.get(key)
            if flight and flight.background and not background:
                flight.future.cancel()
            elif flight and not flight.future.cancelled():
                flight.owners.add(owner)
                return flight
            new = self._flights[key] = Flight(self._executor.submit(job), background, {owner})

        def land(future: Future[Any]) -> None:
            try:
                error = future.exception()
                new.outcome = on_landing(
                    error if isinstance(error, WorkerLost) else future.result()
                )
            except BaseException as error:
                new.error = error
            with self._changed:
                new.landed = True
                if self._flights.get(key) is new:
                    del self._flights[key]
                self._changed.notify_all()

        new.future.add_done_callback(land)
        return new

    def wait(self, flights: Sequence[Flight], work: Work, stage: str) -> list[Any]:
        """The flights' outcomes."""
        done = -1

        def news() -> bool:
            return not work.current() or sum(flight.landed for flight in flights) != done

        while done < len(flights):
            with self._changed:
                # A deadline or a stop that ends the work tells nobody, so look now and then.
                while not self._changed.wait_for(news, 0.2):
                    pass
                done = sum(flight.landed for flight in flights)
            if not work.current() or any(flight.future.cancelled() for flight in flights):
                raise Superseded
            if error := next((flight.error for flight in flights if flight.error), None):
                if isinstance(error, HetqError):
                    raise error
                # The last frame, its source line and the exception.
                cause = str(error).strip().splitlines() or [type(error).__name__]
                place = [line.strip() for line in cause if line.startswith("  File ")][-1:]
                raise HetqError(
                    f"A worker failed while {stage}: {' '.join([cause[-1], *place])}"
                ) from error
            if flights:
                work.report(stage, done, len(flights))
        return [flight.outcome for flight in flights]

    def run(self, jobs: Mapping[str, Callable[[], Any]], work: Work, stage: str) -> list[Any]:
        return self.wait([self.start(key, job, work) for key, job in jobs.items()], work, stage)

    def release(self, work: Work, but: Collection[Flight] = ()) -> None:
        """Ends `work`'s interest in other flights, and cancels those that no current work wants.

        Flights outlive an edit until then, because the new plan may have the same regions.
        """
        with self._changed:
            for flight in list(self._flights.values()):
                if flight not in but:
                    flight.owners.discard(work)
                    if not any(owner.current() for owner in flight.owners):
                        flight.future.cancel()

    def close(self) -> None:
        with self._changed:
            for flight in list(self._flights.values()):
                flight.future.cancel()
            self._changed.notify_all()

    def wake(self) -> None:
        """Makes those who wait ask whether their work is still current."""
        with self._changed:
            self._changed.notify_all()


def intact(outcomes: list[Any], stage: str) -> list[Any]:
    """For jobs in which a lost worker is no backend's fault."""
    for outcome in outcomes:
        if isinstance(outcome, WorkerLost):
            raise HetqError(f"A worker {outcome.how} while {stage}. {outcome.output}".strip())
    return outcomes
