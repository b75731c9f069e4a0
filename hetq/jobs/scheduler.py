"""The one way to run a job: from the cache if it can be, else once, and only while it is wanted."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any

from hetq.errors import HetqError, Superseded
from hetq.jobs.cache import Cache
from hetq.jobs.job import Job, Work, WorkerLost


@dataclass(eq=False)
class Flight:
    future: Future[Any]
    background: bool
    owners: set[Work] = field(default_factory=set)
    landed: bool = False
    outcome: Any = None
    error: BaseException | None = None


class Scheduler:
    def __init__(self, executor: Executor, cache: Cache) -> None:
        self._executor, self.cache = executor, cache
        self._changed = threading.Condition()
        self._flights: dict[str, Flight] = {}

    def run(self, jobs: Sequence[Job], work: Work, stage: str) -> list[Any]:
        """Their outcomes, in order. `stage` is what progress and errors call this work."""
        return self.wait([self.start(job, work, stage) for job in jobs], work, stage)

    def start(
        self, job: Job, owner: Work, stage: str, then: Callable[[Any], None] = lambda outcome: None
    ) -> Flight:
        """Joins the flight of an equal job if there is one. Else `then` is told the outcome."""
        key, background = job.key, getattr(job, "background", False)
        if job.cached and (known := self.cache.get(key)) is not None:
            then(known)
            return Flight(Future(), background, landed=True, outcome=known)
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
                if isinstance(lost := future.exception(), WorkerLost):
                    new.outcome = job.if_lost(lost, stage)
                else:
                    new.outcome = future.result()
                    if job.keeps(new.outcome):
                        self.cache.put(key, new.outcome, wait=False)
                then(new.outcome)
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
