"""The commands. Exit status: 0 done, 1 the model or the plan fails a check, 2 bad input."""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hetq.backends import registry
from hetq.cli import show, show_seen
from hetq.cli.quick_start import Ending
from hetq.errors import HetqError, InputError
from hetq.files import check_outputs, write_output, write_program
from hetq.frames import roomy
from hetq.inputs.sources import files_of, with_context
from hetq.jobs.operators import load_operators
from hetq.plan import Plan, Target, load_plan
from hetq.results.report import picked, plain
from hetq.run.command import Command

if TYPE_CHECKING:
    from hetq.project import Project
    from hetq.results.result import Progress, Result

    Opened = tuple[Project, Callable[[Progress], None]]
    """With a progress bar."""

app = typer.Typer(
    help="Place one model on several ExecuTorch backends, each with its own quantizer. "
    "With no command, opens the app.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_MODEL_HELP = "A .pt2 file, demo:NAME, llm:NAME or file.py:factory."
_SHOWN_HELP = f"{_MODEL_HELP} Or a .pte or an ETRecord, to look at."
Model = Annotated[str, typer.Argument(help=_MODEL_HELP, metavar="MODEL")]
PlanFile = Annotated[Path, typer.Option("--plan", help="The plan, a JSON file.")]
Data = Annotated[
    str | None,
    typer.Option(help="Calibration samples, such as a .npz file, or the word example."),
]
EvalData = Annotated[str | None, typer.Option(help="Samples to measure accuracy on.")]
Metric = Annotated[
    str | None,
    typer.Option(metavar="FILE.py:FUNCTION", help="Your own measure of the model, such as mAP."),
]
RunWith = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="Run the .pte with this, as executor_runner would."),
]
Report = Annotated[Path | None, typer.Option(help="Write the report here, as JSON.")]
Context = Annotated[
    int | None, typer.Option(help="The most tokens that an llm: model remembers. By default, 512.")
]
AllSamples = Annotated[
    bool, typer.Option("--all-samples", help="Give a slow reference model every sample.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Given = tuple[str | None, str | None, str | None]
"""The data, the evaluation data and the metric."""
BackendFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--backend-file",
        help="Run this Python file, and offer the backends in it.",
        callback=lambda files: [registry.register_file(file) or file for file in files or ()],
    ),
]
Operators = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LIBRARY",
        help="Load custom operators from this module, Python file or native library.",
        callback=lambda names: [load_operators(name) or name for name in names or ()],
    ),
]
Cluster = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Do the work on the Dask cluster with this scheduler, such as tcp://build:8786.",
        callback=lambda address: address and (os.environ.update(HETQ_CLUSTER=address) or address),
    ),
]


@app.command()
def ui(
    model: Annotated[str | None, typer.Argument(help=_SHOWN_HELP, metavar="[MODEL]")] = None,
    data: Data = None,
    plan: Annotated[str | None, typer.Option(help="The plan to start from.")] = None,
    eval_data: EvalData = None,
    metric: Metric = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port to serve on.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="Serve on this IPv4 address, to those who have the token.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the app in a browser.")] = True,
    run_with: RunWith = None,
    backend_files: BackendFiles = None,
    operators: Operators = None,
    context: Context = None,
    cluster: Cluster = None,
) -> None:
    """Open the app. Without a model, on the demo."""
    model = with_context(model, context)
    if plan:
        registry.adapters(load_plan(plan))
    if run_with is not None:
        Command.parse(run_with)
    from hetq.ui.server import serve

    where: dict[str, Any] = {"port": port, "host": host, "open_browser": browser}
    serve(model, data, plan, eval_data=eval_data, metric=metric, run_with=run_with, **where)


@app.command()
def build(
    model: Model,
    plan: PlanFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte file to write.")],
    data: Data = None,
    eval_data: EvalData = None,
    metric: Metric = None,
    report: Report = None,
    run_with: RunWith = None,
    backend_files: BackendFiles = None,
    operators: Operators = None,
    context: Context = None,
    cluster: Cluster = None,
    all_samples: AllSamples = False,
) -> None:
    """Lower, link and verify, and write the .pte if it passes."""
    from hetq.cli.earlier import EarlierBuild

    model = with_context(model, context)
    given, loaded = (data, eval_data, metric), load_plan(plan)
    weights = output.with_suffix(".ptd") if loaded.external_weights and output.name else None
    reads = [plan, *(backend_files or ())]
    opening = opened(model, loaded, given, [output, report, weights], reads, run_with)
    runs_code = metric is not None or run_with is not None
    earlier = None if runs_code else EarlierBuild(model, loaded, given[:2], all_samples)
    if earlier and (result := earlier.result()):
        write_program(output, result.pte, result.ptd)
    else:
        with opening as (project, progress):
            result = project.build(output, progress, all_samples=all_samples)
        if earlier:
            earlier.keep(result)
    written = f"{output} and {output.with_suffix('.ptd')}" if result.ptd else output
    _conclude(result, report, f"Wrote {written}" if result.ok else f"Did not write {output}")


@app.command()
def check(
    model: Model,
    plan: PlanFile,
    data: Data = None,
    eval_data: EvalData = None,
    metric: Metric = None,
    report: Report = None,
    run_with: RunWith = None,
    backend_files: BackendFiles = None,
    operators: Operators = None,
    context: Context = None,
    cluster: Cluster = None,
    all_samples: AllSamples = False,
) -> None:
    """Do all that build does, but write no .pte. Exits with 1 if the plan fails."""
    model = with_context(model, context)
    given = data, eval_data, metric
    with opened(model, plan, given, [report], backend_files, run_with) as (project, progress):
        result = project.verify(progress, all_samples=all_samples)
    _conclude(result, report, "The plan passes" if result.ok else "The plan fails")


@app.command()
def diagnose(
    model: Model,
    backend: Annotated[
        list[str],
        typer.Option(
            help="NAME or NAME:SCHEME, then any ,OPTION=VALUE. "
            "Given twice, the second takes what the first rejects."
        ),
    ],
    data: Data = None,
    report: Report = None,
    reproducers: Annotated[
        Path | None, typer.Option(help="A folder for a reproducer of each backend failure.")
    ] = None,
    backend_files: BackendFiles = None,
    operators: Operators = None,
) -> None:
    """Put the whole model on a backend, and explain all that goes wrong."""
    if len(backend) > 2:
        raise InputError("Give --backend once or twice. For more targets, write a plan.")
    targets = {text: _target(text) for text in backend}
    plan = Plan(targets=targets, default=backend[-1])
    with opened(model, plan, (data, None, None), [report], backend_files) as (project, progress):
        if len(targets) == 2:
            project.place_selection(backend[0], [node.name for node in project.graph.ops])
        result = project.verify(progress)
        for finding in result.findings:
            if reproducers and finding.reproducible:
                reproducers.mkdir(parents=True, exist_ok=True)
                name = f"{finding.kind}-{finding.nodes[0]}.zip"
                check_outputs([reproducers / name], project.sources)
                write_output(reproducers / name, project.reproducer(finding))
    _conclude(result, report, "It builds" if result.ok else "It does not build", everything=True)


@app.command()
def inspect(
    model: Annotated[str, typer.Argument(help=_SHOWN_HELP, metavar="MODEL")],
    as_json: Json = False,
    method: Annotated[str | None, typer.Option(help="Of a program: the one to report.")] = None,
    etdump: Annotated[Path | None, typer.Option(help="Of a program: a run to time it by.")] = None,
    etdump_mhz: Annotated[float | None, typer.Option(help="The rate of its ticks.")] = None,
    operators: Operators = None,
) -> None:
    """List a model's inputs, modules and ops, or explain a .pte or an ETRecord."""
    import hetq
    from hetq.seen.files import is_program

    if is_program(model):
        seen = hetq.inspect(model)
        seen = seen.choose(method) if method else seen
        costs = seen.costs(etdump, etdump_mhz)
        if as_json:
            return print_json(seen.to_dict() | {"costs": costs and costs.to_dict()})
        show_seen.summary(seen)
        return show_seen.costs(costs) if costs else None
    if etdump:
        raise InputError("--etdump goes with a .pte or an ETRecord. For a model, use hetq cost.")
    with hetq.open(model) as project:
        graph, methods = project.graph, project.methods
    if not as_json:
        return show.model(project.name, graph, methods)

    fields = "name", "method", "module", "op", "inputs", "outputs", "weights", "macs", "source"
    ends = {f"{kind}s": list(show.ends(graph, kind)) for kind in ("input", "output")}
    nodes = [picked(node, *fields) for node in graph.ops]
    print_json(
        {
            "name": project.name,
            **ends,
            "methods": methods,
            "modules": list(graph.modules),
            "nodes": nodes,
        }
    )


@app.command()
def backends(
    name: Annotated[
        str | None,
        typer.Option("--check", metavar="NAME", help="Check this adapter against the contract."),
    ] = None,
    as_json: Json = False,
    backend_files: BackendFiles = None,
) -> None:
    """List the backends, and what each can do on this machine."""
    if name is not None:
        from hetq.conformance import check_backend

        with show.status(f"Checking {name}"):
            checks = check_backend(name)
        (print_json if as_json else show.conformance)(checks)
        raise typer.Exit(int(any(check.outcome == "failed" for check in checks)))
    (print_json if as_json else show.backends)(registry.describe())


def print_json(value: Any) -> None:
    print(json.dumps(plain(value), indent=2))


def _target(text: str) -> Target:
    head, *options = text.split(",")
    name, _, scheme = head.partition(":")
    pairs = (option.partition("=") for option in options)
    target = Target(backend=name, quantization=scheme or None, options={k: v for k, _, v in pairs})
    try:
        registry.adapter(target)
    except InputError as error:
        raise InputError(f"--backend {text}: {error}") from None
    return target


def opened(
    model: str,
    plan: Plan | Path,
    given: Given,
    writes: Sequence[Path | None],
    reads: Any = (),
    run_with: str | None = None,
) -> AbstractContextManager[Opened]:
    """Refuses at once an output that would destroy a named input. Entering it opens the project."""
    from hetq.cli.earlier import is_only_data

    registry.adapters(loaded := load_plan(plan))
    data, eval_data, metric = given
    named = [each for each in (plan, *(reads or ())) if isinstance(each, Path)]
    named += [Path(name) for name in (data, eval_data) if name]
    named += [file for name in (model, metric) if name for file in files_of(name)]
    if (profile := loaded.device.profile) and Path(profile).is_file():
        named.append(Path(profile))
    if run_with is not None:
        named += map(Path, filter(os.path.isfile, Command.parse(run_with).words))
    check_outputs(writes, named)
    Ending.plain = is_only_data(model) and metric is None and not registry.has_files()
    return _opening(model, loaded, given, writes, run_with)


@contextmanager
def _opening(
    model: str, loaded: Plan, given: Given, writes: Sequence[Path | None], run_with: str | None
) -> Iterator[Opened]:
    from hetq.jobs.pool import warm_up

    data, eval_data, metric = given
    # The workers import their stack while this process imports its own.
    warm_up()
    import hetq
    from hetq.inputs.models.load import load_model

    with show.status(f"Opening {model}"):
        check_outputs(writes, (read := load_model(model)).sources)
        project = hetq.open(
            read, data, loaded, eval_data=eval_data, metric=metric, run_with=run_with
        )
    with project, show.progress() as progress:
        check_outputs(writes, project.sources)
        yield project, progress


def write_report(report: Path | None, content: Callable[[], dict[str, Any]]) -> None:
    if report:
        write_output(report, (json.dumps(content(), indent=2) + "\n").encode())


def _conclude(result: Result, report: Path | None, verdict: str, everything: bool = False) -> None:
    show.result(result, verdict, everything)
    write_report(report, result.to_dict)
    raise typer.Exit(0 if result.ok else 1)


def main() -> None:
    arguments = sys.argv[1:]
    first = arguments[0] if arguments else "--"
    # A model's name always has a dot or a colon, so a misspelt command is still an error.
    if first != "--help" and (first.startswith("-") or "." in first or ":" in first):
        arguments.insert(0, "ui")
    # Unwinding removes scratch files and stops the workers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        roomy(lambda: app(arguments, prog_name="hetq"))
    except HetqError as error:
        show.error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)


def as_process() -> None:
    """`main`, for a process that has nothing else to do."""
    try:
        main()
    except SystemExit as end:
        Ending.status = end.code if isinstance(end.code, int) else None
        raise
