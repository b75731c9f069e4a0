"""The commands that take a plan out of the app: `export` and `diff`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

from hetq.cli import show
from hetq.cli.commands import (
    BackendFiles,
    Context,
    Data,
    EvalData,
    Metric,
    Model,
    Operators,
    PlanFile,
    app,
    opened,
)
from hetq.errors import HetqError, InputError
from hetq.export.tables import placement_csv, qparams_csv
from hetq.files import check_outputs, write_output
from hetq.inputs.sources import with_context
from hetq.plan import load_plan
from hetq.plan.diff import differences


@app.command()
def export(
    kind: Annotated[
        Literal["script", "html", "placement", "qparams", "etrecord", "firmware"],
        typer.Argument(
            help="script: rebuilds the .pte without hetq. html: an offline report. "
            "placement, qparams: CSV. etrecord: for ExecuTorch's Inspector. "
            "firmware: a folder with the .pte, a C header and the operators to link."
        ),
    ],
    model: Model,
    plan: PlanFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file or folder to write.")],
    data: Data = None,
    eval_data: EvalData = None,
    metric: Metric = None,
    backend_files: BackendFiles = None,
    operators: Operators = None,
) -> None:
    """Write a script, an HTML report, a table, an ETRecord or the files for firmware."""
    given = data, eval_data, metric
    writes = _in_folder(output) if kind == "firmware" else [output]
    with opened(model, plan, given, writes, backend_files) as (project, progress):
        result = project.verify(progress)
        if kind in ("script", "etrecord", "firmware") and not result.ok:
            show.result(result, f"Did not write {output}", everything=False)
            raise HetqError("The plan fails its checks.")
        if kind == "firmware":
            made = {output / name: each for name, each in project.export(kind).items()}
            show.summary(result, everything=False)
            _make_folder(output)
        elif kind in ("script", "etrecord"):
            (_, main), *others = project.export(kind, output.stem).items()
            made = {output: main} | {output.with_name(name): each for name, each in others}
        elif kind == "html":
            from hetq.ui.offline import offline_report

            made = {output: offline_report(project, result).encode()}
        else:
            table = placement_csv if kind == "placement" else qparams_csv
            made = {output: table(result).encode()}
    check_outputs(made, [plan, *(backend_files or ()), *project.sources])
    for path, content in made.items():
        write_output(path, content)
        show.wrote(path, len(content))


def _in_folder(folder: Path) -> list[Path]:
    """What to check before the work: a file in the folder, or else the place for the folder."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"Cannot write into {folder}: it is not a folder.")
    return [folder / "model.pte" if folder.is_dir() else folder]


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}.") from None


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
    operators: Operators = None,
    context: Context = None,
) -> None:
    """Show how two plans differ and, given a model, what that changes."""
    model = with_context(model, context)
    plans = load_plan(first), load_plan(second)
    show.differences(differences(*plans))
    if model:
        from hetq.results.comparison import compare

        with opened(model, plans[0], (data, eval_data, metric), []) as (project, progress):
            results = project.verify(progress), project.try_plan(plans[1], progress)
            costs = [
                project.costs(result.plan, progress=progress) if result.accuracy else None
                for result in results
            ]
        show.comparison(compare(*results, *costs), str(first), str(second))
