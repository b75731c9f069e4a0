"""The command that measures the ways to win back accuracy."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from hetq.cli import show
from hetq.cli.commands import (
    BackendFiles,
    Context,
    Data,
    EvalData,
    Model,
    PlanFile,
    Report,
    app,
    opened,
    write_report,
)
from hetq.files import write_output
from hetq.inputs.sources import with_context


@app.command()
def recover(
    model: Model,
    plan: PlanFile,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the most accurate plan here.")
    ] = None,
    data: Data = None,
    eval_data: EvalData = None,
    report: Report = None,
    backend_files: BackendFiles = None,
    context: Context = None,
) -> None:
    """Show what better rounding and ranges gain, by building the plan with and without each."""
    model = with_context(model, context)
    given = data, eval_data, None
    with opened(model, plan, given, [output, report], backend_files) as (project, progress):
        found, best = project.recoveries(progress), project.plan
    numbers = "Without", "With", "Gain"
    table = show.table("Recovery", "Targets", "Now", *numbers, numbers=numbers)
    for each in found:
        figures = each.without_it.headline, each.with_it.headline, each.gain
        table.add_row(each.title, ", ".join(each.targets), "on" if each.on else "off", *figures)
    if found:
        show.out.print(table)
    show.out.print(f"These are {found[0].with_it.source}." if found else "No recovery applies.")
    if fixes := [(abs(each.gain_db), each.fix) for each in found if each.fix]:
        fix = max(fixes, key=lambda pair: pair[0])[1]
        show.out.print(f"{'Applied' if output else 'Try'}: {fix.label}", style="cyan")
        best = fix.plan
    if output:
        write_output(output, best.to_json().encode())
    write_report(report, lambda: {"recoveries": [each.to_dict() for each in found]})
