"""The commands that take a plan out of the app: `export` and `diff`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hetq.cli import show
from hetq.cli.commands import (
    BackendFiles,
    Data,
    EvalData,
    Files,
    Metric,
    Model,
    PlanFile,
    app,
    opened,
    register_backends,
)
from hetq.errors import HetqError
from hetq.files import check_outputs, write_output
from hetq.plan import load_plan
from hetq.plan.diff import differences


class Kind(StrEnum):
    script = "script"
    html = "html"
    placement = "placement"
    qparams = "qparams"
    etrecord = "etrecord"


@app.command()
def export(
    kind: Annotated[
        Kind,
        typer.Argument(
            help="script: rebuilds the .pte without hetq. html: an offline report. "
            "placement, qparams: CSV. etrecord: for ExecuTorch's Inspector."
        ),
    ],
    model: Model,
    plan: PlanFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    data: Data = None,
    eval_data: EvalData = None,
    metric: Metric = None,
    backend_files: BackendFiles = None,
) -> None:
    """Write a script, an HTML report, a table or an ETRecord."""
    files = Files([plan, *register_backends(backend_files)], [output])
    with opened(model, load_plan(plan), data, eval_data, metric, files) as project:
        with show.progress() as progress:
            result = project.verify(progress)
        with show.status("Exporting"):
            if kind in (Kind.script, Kind.etrecord):
                if not result.ok:
                    show.result(result, f"Did not write {output}", everything=False)
                    raise HetqError("The plan fails its checks.")
                (_, main), *others = project.export(kind, output.stem).items()
                made = {output: main} | {output.with_name(name): each for name, each in others}
            elif kind is Kind.html:
                from hetq.ui.offline import offline_report

                made = {output: offline_report(project, result).encode()}
            else:
                from hetq.export.tables import placement_csv, qparams_csv

                table = placement_csv if kind is Kind.placement else qparams_csv
                made = {output: table(result).encode()}
    check_outputs(made, [*files.reads, *project.sources])
    for path, content in made.items():
        write_output(path, content)
        show.wrote(path, len(content))


@app.command()
def diff(
    first: Annotated[Path, typer.Argument(metavar="PLAN_A")],
    second: Annotated[Path, typer.Argument(metavar="PLAN_B")],
    model: Annotated[
        str | None, typer.Argument(help="Also build both, and compare.", metavar="[MODEL]")
    ] = None,
    data: Data = None,
    eval_data: EvalData = None,
    metric: Metric = None,
    backend_files: BackendFiles = None,
) -> None:
    """Show how two plans differ and, given a model, what that changes."""
    register_backends(backend_files)
    plans = load_plan(first), load_plan(second)
    show.differences(differences(*plans))
    if model:
        from hetq.results.comparison import compare

        with (
            opened(model, plans[0], data, eval_data, metric) as project,
            show.progress() as progress,
        ):
            results = project.verify(progress), project.try_plan(plans[1], progress)
            costs = [
                project.costs(result.plan, progress=progress) if result.accuracy else None
                for result in results
            ]
        show.comparison(compare(*results, *costs), str(first), str(second))
