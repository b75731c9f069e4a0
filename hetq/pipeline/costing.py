"""The costs of one plan, with the device's own times from a file or from the user's command."""

import os
from dataclasses import replace

from hetq.analysis import cost
from hetq.analysis.verify.by_command import OnDevice
from hetq.errors import HetqError
from hetq.jobs.job import Work
from hetq.pipeline.build import Build
from hetq.results.costs import Costs
from hetq.run.command import Command

ETDumpSource = str | os.PathLike[str] | bytes


def costs(
    now: Build, work: Work, etdump: ETDumpSource | None, mhz: float | None, command: Command | None
) -> Costs:
    """An `etdump` that is given comes before the command's."""
    trace, notes = None, tuple[str, ...]()
    if etdump is not None or command:
        mhz, notes = cost.clock(now.plan, mhz)
        trace = None if etdump is None else cost.Trace.read(etdump, mhz)
    confirmed = now.confirm(work)
    if not (result := now.result(confirmed)).ok:
        raise HetqError(f"The plan gives no program to cost. {result.findings[0].message}")
    if command and mhz is not None and not trace:
        trace = _recorded(now, work, command, mhz)
        silent = f"The command {command.name} wrote no ETDump, so no time here is from it."
        notes = notes if trace else (silent,)
    found = cost.costs(now.engine, now.link(now.confirm(work), work), work, trace)
    return replace(found, notes=(*found.notes, *notes))


def _recorded(now: Build, work: Work, command: Command, mhz: float) -> cost.Trace | None:
    """A program that misses a floor still has a cost, so it need not pass its checks."""
    verified = now.verify(now.confirm(work), work, explain=False)
    found, result = verified.verification, verified.result
    if not (found and found.pte and found.needs):
        why = result.obstacle.message
        raise HetqError(f"The plan gives no program for {command.name} to run. {why}")
    engine = now.engine
    device = OnDevice(command, engine, found.pte, found.needs, work)
    if (etdump := device.etdump(now.evaluation.samples, cost.MOST_BYTES + 1)) is None:
        return None
    return replace(cost.Trace.read(etdump, mhz), source=f"measured by the command {command.name}")
