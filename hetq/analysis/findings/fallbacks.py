"""Ops that do not run where, or how, the plan asked."""

from collections import defaultdict
from collections.abc import Iterator

from hetq.analysis import fixes
from hetq.analysis.placed import PlacedModel
from hetq.partition.answers import Rejection
from hetq.results.result import Finding, Severity
from hetq.results.wording import naming

_KINDS: dict[str, tuple[Severity, str]] = {
    "rejected": ("warning", "rejected"),
    "guarded": ("warning", "kept-in-float"),
    "undecomposed": ("warning", "not-decomposed"),
    # An exception is a backend's repeatable way to say no. A crash or a hang may come from the
    # machine, so a build that steered around it could not be made again.
    "raised": ("warning", "backend-raised"),
    "unrunnable": ("warning", "delegate-failed"),
    "internal": ("warning", "hetq-fault"),
    "misfit": ("error", "hetq-fault"),
    "crashed": ("error", "backend-crashed"),
    "hung": ("error", "backend-hung"),
}


def turned_down(now: PlacedModel) -> Iterator[Finding]:
    groups: dict[tuple[str, str, str, str], list[tuple[str, Rejection]]] = defaultdict(list)
    rejected = (u for part in now.partition.parts for u in part.answer.verdicts.rejected)
    for unit in dict.fromkeys([*now.partition.moves, *rejected]):
        for move in now.journey(unit):
            why = move.rejection
            if not why.follows and why.cause != "fused":
                groups[move.target, why.cause, why.reason, now.actual(unit)].append((unit, why))
    for (target, cause, reason, actual), members in sorted(
        groups.items(), key=lambda g: -len(g[1])
    ):
        nodes, why = tuple(unit for unit, _ in members), members[0][1]
        severity, kind = _KINDS[cause]
        outcome = f"Moved to {actual}." if actual != "portable" else "Left on portable kernels."
        if nodes[0] in now.partition.stranded:
            severity, outcome = "error", "Nothing can lower it: change the model there."
        elif cause in ("raised", "unrunnable") and not any(
            d.target == target for d in now.delegates
        ):
            severity, outcome = "error", f"That leaves {target} nothing to run: check its options."
        elif cause == "rejected" and now.model.language and target == now.plan.default:
            # Its lookups and its arithmetic on positions take no time, and have no better place.
            severity = severity if any(now.graph.nodes[n].macs for n in nodes) else "info"
        if cause == "internal":
            outcome = f"{'' if severity == 'error' else outcome} Please report it.".strip()
        if cause == "undecomposed":
            outcome += " Its partitioner kept it from being decomposed, and then did not take it."
        if actual in now.plan.targets:
            offers = [*fixes.move(now, nodes, actual)]
        else:
            offers = [*fixes.to_takers(now, nodes)]
        if why.needs_more_bits:
            offers += fixes.widen(now, nodes, target)
        if cause in ("crashed", "hung"):
            offers += fixes.run_on_portable(now, nodes)
        yield Finding(
            severity,
            kind,
            nodes,
            f"{target} does not run {naming(now.graph, nodes)}, because {reason}. {outcome}",
            detail=why.detail,
            fixes=tuple(offers),
            reproducible=bool(why.culprits) and kind != "hetq-fault" and now.state != "predicted",
        )


def partly_delegated(now: PlacedModel) -> Iterator[Finding]:
    groups: dict[tuple[str, Rejection], list[str]] = defaultdict(list)
    for part in now.partition.parts:
        for unit, why in part.answer.verdicts.partly.items():
            groups[part.target, Rejection(why.cause, why.reason)].append(unit)
    for (target, why), nodes in groups.items():
        yield Finding(
            "warning",
            "partly-delegated",
            tuple(nodes),
            f"{target} runs only part of {naming(now.graph, nodes)}, because {why.reason}. "
            "The rest runs on portable kernels.",
            detail=now.part_of[nodes[0]].answer.verdicts.partly[nodes[0]].detail,
            fixes=tuple(fixes.to_takers(now, nodes)),
        )


def safeguards(now: PlacedModel) -> Iterator[Finding]:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for unit, reason in now.partition.spared.items():
        groups["kept-in-float", f"it is kept in float, because {reason}"].append(unit)
    for unit, reason in now.partition.widened.items():
        groups["widened", f"it has 16-bit activations, because {reason}"].append(unit)
    for part in now.partition.parts:
        for name, what in part.answer.lowered.repairs.items() if part.answer.lowered else ():
            groups["fault-avoided", what].append(name)
        for name, what in part.answer.lowered.rewrites.items() if part.answer.lowered else ():
            groups["rewritten", what].append(name)
        for name, done in part.answer.lowered.recoveries.items() if part.answer.lowered else ():
            for what in done:
                groups["recovered", what].append(name)
    for (kind, what), nodes in groups.items():
        yield Finding("info", kind, tuple(nodes), f"{naming(now.graph, nodes)}: {what}.")
