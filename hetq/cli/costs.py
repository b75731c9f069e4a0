"""The commands that weigh plans: `cost` and `auto`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from hetq.cli import show_costs
from hetq.cli.commands import (
    BackendFiles,
    Cluster,
    Context,
    Data,
    EvalData,
    Metric,
    Model,
    Operators,
    PlanFile,
    Report,
    RunWith,
    app,
    opened,
    write_report,
)
from hetq.files import write_output
from hetq.inputs.sources import with_context
from hetq.plan import load_plan


@app.command()
def cost(
    model: Model,
    plan: PlanFile,
    data: Data = None,
    etdump: Annotated[
        Path | None, typer.Option(help="An ETDump that the device recorded from this plan's .pte.")
    ] = None,
    etdump_mhz: Annotated[
        float | None,
        typer.Option(help="The rate of its ticks. By default the device's, or 1000: nanoseconds."),
    ] = None,
    run_with: RunWith = None,
    report: Report = None,
    backend_files: BackendFiles = None,
    operators: Operators = None,
    context: Context = None,
    cluster: Cluster = None,
) -> None:
    """Show what each region and boundary costs, on this host and on the device."""
    model = with_context(model, context)
    reads = [etdump, *(backend_files or ())]
    given = data, None, None
    with opened(model, plan, given, [report], reads, run_with) as (project, progress):
        costs = project.costs(etdump=etdump, etdump_mhz=etdump_mhz, progress=progress)
        result = project.lower()
    show_costs.costs(costs)
    write_report(report, lambda: result.to_dict() | {"cost": costs.to_dict()})


@app.command()
def auto(
    model: Model,
    plan: PlanFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The plan to write.")],
    data: Data = None,
    eval_data: EvalData = None,
    metric: Metric = None,
    minimize: Annotated[
        str, typer.Option(help="time or size above a floor, or error within --max-size.")
    ] = "time",
    min_sqnr: Annotated[float | None, typer.Option(help="The floor, in dB.")] = None,
    max_kl: Annotated[float | None, typer.Option(help="The floor for a language model.")] = None,
    max_top1_drop: Annotated[
        float | None, typer.Option(help="The floor, in percentage points. It needs labels.")
    ] = None,
    max_metric_drop: Annotated[
        float | None, typer.Option(help="The floor, in the units of --metric.")
    ] = None,
    max_size: Annotated[int | None, typer.Option(help="Of the .pte, in bytes.")] = None,
    max_sram: Annotated[
        int | None, typer.Option(help="Of all that lies in SRAM, in bytes.")
    ] = None,
    max_delegates: Annotated[int | None, typer.Option(help="In the whole program.")] = None,
    keep_rules: Annotated[
        bool, typer.Option(help="Leave the ops that your own rules place where they are.")
    ] = True,
    seconds: Annotated[float, typer.Option(help="Then verify the best plan so far.")] = 600,
    seed: Annotated[int, typer.Option(help="Chooses the samples that the search sees.")] = 0,
    timings: Annotated[
        Path | None, typer.Option(help="Keep this host's timings in this file, to repeat a search.")
    ] = None,
    report: Report = None,
    backend_files: BackendFiles = None,
    operators: Operators = None,
    context: Context = None,
    cluster: Cluster = None,
) -> None:
    """Find the fastest, smallest or most accurate plan. If none meets the goal, exits with 1."""
    model = with_context(model, context)
    from hetq.results.proposal import Goal

    options = {
        "minimize": minimize,
        "min_sqnr_db": min_sqnr,
        "max_kl": max_kl,
        "max_top1_drop": max_top1_drop,
        "max_metric_drop": max_metric_drop,
        "max_pte_bytes": max_size,
        "max_sram_bytes": max_sram,
        "max_delegates": max_delegates,
        "keep_rules": keep_rules,
        "seconds": seconds,
        "seed": seed,
        "timings": timings,
    }
    Goal.of(options).require(load_plan(plan))
    given, writes = (data, eval_data, metric), [output, report, timings]
    with opened(model, plan, given, writes, backend_files) as (project, progress):
        proposal = project.auto(progress=progress, **options)  # type: ignore[arg-type]
    write_output(output, proposal.plan.to_json().encode())
    show_costs.proposal(proposal, str(output))
    write_report(report, proposal.to_dict)
    raise typer.Exit(0 if proposal.met else 1)
