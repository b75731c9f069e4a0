"""What the commands print."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from rich import box, filesize
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from hetq.results.accuracy import Accuracy
from hetq.results.needs import MEMORIES, Needs
from hetq.results.wording import count

if TYPE_CHECKING:
    from hetq.backends.registry import BackendInfo
    from hetq.conformance import Check
    from hetq.graph.model import Graph, Tensor
    from hetq.plan.diff import Difference
    from hetq.results import result as results
    from hetq.results.comparison import Comparison

# Without markup, a module named `[bold]` prints as it is.
out = Console(markup=False, highlight=False, emoji=False)
_err = Console(markup=False, highlight=False, emoji=False, stderr=True)
_STYLES = {"error": "bold red", "warning": "yellow", "info": "dim"}
_MOST_FINDINGS = 8
_MOST_DETAILS = 12


def error(message: str) -> None:
    _err.print(Text.assemble(("error: ", "bold red"), message), soft_wrap=True)


def status(message: str) -> AbstractContextManager[Any]:
    return _err.status(Text(message))


@contextmanager
def progress() -> Iterator[Callable[[results.Progress], None]]:
    columns = "{task.description:<12}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    how: dict[str, Any] = {"console": _err, "transient": True, "disable": not _err.is_terminal}
    with Progress(*columns, "{task.fields[note]}", **how) as bars:
        tasks: dict[str, Any] = {}

        def advance(step: results.Progress) -> None:
            if step.stage not in tasks:
                tasks[step.stage] = bars.add_task(step.stage.capitalize(), note="")
            note = f"{step.accuracy.headline} so far" if step.accuracy else ""
            bars.update(tasks[step.stage], completed=step.done, total=step.total, note=note)

        yield advance


def table(*headers: str, numbers: Sequence[str] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        made.add_column(header, justify="right" if header in numbers else "left", overflow="fold")
    return made


def result(result: results.Result, verdict: str, everything: bool) -> None:
    summary(result, everything)
    size = f" ({filesize.decimal(result.pte_bytes or 0)})" if result.pte else ""
    out.print(f"{verdict}{size}.", style="bold green" if result.ok else "bold red", soft_wrap=True)


def summary(result: results.Result, everything: bool) -> None:
    numbers = ("Asked", "Runs", "Delegates", "Size")
    rows = table("Target", "Backend", *numbers, numbers=numbers)
    asked = Counter(node.requested for node in result.nodes.values())
    runs = Counter(node.actual for node in result.nodes.values())
    for name in dict.fromkeys([*result.plan.targets, *runs]):
        if asked[name] or runs[name]:
            target = result.plan.targets.get(name)
            sizes = [d.nbytes or 0 for d in result.delegates if d.target == name]
            rows.add_row(
                name,
                f"{target.backend} {target.quantization or ''}" if target else "",
                *(str(number) for number in (asked[name], runs[name], len(sizes))),
                filesize.decimal(sum(sizes)) if sizes else "",
            )
    out.print(rows)
    shown = [
        f
        for n, f in enumerate(result.findings)
        if everything or n < _MOST_FINDINGS or f.severity == "error"
    ]
    for finding in shown:
        out.print(
            Text.assemble((f"{finding.severity}: ", _STYLES[finding.severity]), finding.message),
            soft_wrap=True,
        )
        if finding.detail and (everything or finding.severity == "error"):
            out.print(Padding(Text(finding.detail, "dim"), (0, 0, 0, 4), expand=False))
        if finding.fixes:
            out.print(f"    Try: {'; '.join(fix.label for fix in finding.fixes)}", style="cyan")
    if hidden := len(result.findings) - len(shown):
        out.print(f"{hidden} more findings are in the report (--report).", style="dim")
    if shown:
        out.print()
    if kinds := Counter(boundary.kind for boundary in result.boundaries):
        out.print("Boundaries: " + ", ".join(f"{n} {kind}" for kind, n in kinds.items()))
    if result.accuracy:
        _accuracy(result.accuracy)
    if result.needs:
        _needs(result.needs)


def _needs(needs: Needs) -> None:
    operators = f" ({count(len(needs.operators), 'operator')})" if needs.operators else ""
    out.print(f"Needs: {needs.linked}{operators}. {needs.verdict}", soft_wrap=True)
    sizes = ((needs.bytes_in(memory), words) for memory, words in MEMORIES.items())
    held = ", ".join(f"{filesize.decimal(size)} of {words}" for size, words in sizes if size)
    more = f", and what {', '.join(needs.uncounted)} will allocate" if needs.uncounted else ""
    out.print(f"Memory: {held}{more}", soft_wrap=True)


def _accuracy(accuracy: Accuracy) -> None:
    data = "held-out" if accuracy.held_out else "calibration"
    title = "SQNR" if accuracy.outputs_db and accuracy.kl is None else "Accuracy"
    line = f"{title}: {accuracy.headline}, {accuracy.source}"
    more = f" of {accuracy.available}; see --all-samples" if accuracy.partial else ""
    out.print(f"{line} ({data} samples: {accuracy.samples}{more})", soft_wrap=True)
    for name, summary in accuracy.details[:_MOST_DETAILS]:
        out.print(f"  {name}: {summary}", soft_wrap=True)
    if accuracy.top1 is not None:
        out.print(f"Top-1: {accuracy.top1:.1%} (float: {accuracy.float_top1:.1%})")
    if metric := accuracy.metric:
        out.print(f"{metric.name}: {metric.value:.4g} (float: {metric.float_value:.4g})")


def wrote(path: object, size: int) -> None:
    out.print(f"Wrote {path} ({filesize.decimal(size)}).", soft_wrap=True)


def differences(found: Sequence[Difference]) -> None:
    for sign, line in found:
        out.print(f"{sign} {line}", style="red" if sign == "-" else "green", soft_wrap=True)
    if not found:
        out.print("The plans are the same.")


def comparison(found: Comparison, first: str, second: str) -> None:
    rows = table("", "A", "B", "Change", numbers=("A", "B", "Change"))
    for measure in found.measures:
        rows.add_row(*measure)
    out.print(f"\nA is {first}, and B is {second}.", rows, sep="", soft_wrap=False)
    routes: dict[tuple[str, str], list[str]] = {}
    for move in found.moves:
        routes.setdefault((move.first, move.second), []).append(move.node)
    for (source, destination), nodes in routes.items():
        out.print(f"{source} → {destination} ({len(nodes)}): {', '.join(nodes)}")
    if not routes:
        out.print("No op moves.")


def ends(graph: Graph, kind: str) -> Iterator[Tensor]:
    return (t for node in graph.nodes.values() if node.kind == kind for t in node.outputs)


def model(name: str, graph: Graph, methods: Sequence[str]) -> None:
    def described(tensor: Tensor) -> str:
        return f"{tensor.name}: {tensor.dtype}[{', '.join(map(str, tensor.shape))}]"

    out.print(name, style="bold")
    if methods:
        out.print(f"Methods: {', '.join(methods)}")
    for kind in ("input", "output"):
        out.print(f"{kind.capitalize()}s: {', '.join(map(described, ends(graph, kind)))}")
    numbers = ("Ops", "MACs", "Weights")
    rows = table("Module", *numbers, numbers=numbers)
    order = {node: index for index, node in enumerate(graph.nodes)}
    modules = sorted(graph.modules.items(), key=lambda item: min(map(order.__getitem__, item[1])))
    depth = max(
        (d for d in range(5) if sum(p.count(".") <= d for p, _ in modules) <= 60), default=0
    )
    shown = [(path, members) for path, members in modules if path.count(".") <= depth]
    for path, members in [("(whole model)", frozenset(n.name for n in graph.ops)), *shown]:
        nodes = [graph.nodes[member] for member in members]
        weights = {weight.name: weight.nbytes for node in nodes for weight in node.weights}
        macs = sum(node.macs for node in nodes)
        rows.add_row(path, f"{len(nodes):,}", f"{macs:,}", filesize.decimal(sum(weights.values())))
    out.print(rows)
    kinds = Counter(node.op for node in graph.ops)
    out.print("Operators: " + ", ".join(f"{op} ×{n}" for op, n in kinds.most_common()))
    out.print("--json lists every module and node.", style="dim")


def backends(infos: Sequence[BackendInfo]) -> None:
    rows = table("Backend", "Quantize", "Compile", "Run", "Schemes")
    for info in infos:
        able = ("yes" if can else "no" for can in (info.quantizes, info.compiles))
        rows.add_row(info.name, *able, info.runs_on if info.runs else "no", ", ".join(info.schemes))
    out.print(rows)
    for info in infos:
        note = info.note if info.deployable else f"Not deployable. {info.note}"
        if said := f"Needs {info.missing}" if info.missing else note:
            out.print(Text.assemble((f"{info.name}: ", "bold"), said), soft_wrap=True)
    out.print("--json lists each backend's options.", style="dim")


def conformance(checks: Sequence[Check]) -> None:
    styles = {"passed": "green", "failed": "bold red", "skipped": "dim"}
    rows = table("Scheme", "Step", "Outcome", "")
    for check in checks:
        outcome = Text(check.outcome, styles[check.outcome])
        rows.add_row(check.scheme or "", check.step, outcome, check.message)
    out.print(rows)
