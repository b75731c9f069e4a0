"""Tries each fix by prediction, so that only those which help are offered."""

from collections.abc import Mapping
from dataclasses import replace

from hetq.analysis.findings.cuts import NEEDLESS_CUTS
from hetq.backends import registry
from hetq.jobs.job import Work
from hetq.pipeline.build import Build
from hetq.plan import Plan
from hetq.results.result import NOT_ON_DEVICE, Finding, Fix, Result

_MOST_FINDINGS = 32
"""Each fix costs a prediction. Later findings get theirs as the worse ones are mended."""


class Adviser:
    """For one revision. `before_fix` has the earlier target of each op that the last fix moved."""

    def __init__(self, now: Build, before_fix: Mapping[str, str]) -> None:
        self.now, self._before_fix = now, before_fix
        self._verdicts: dict[tuple[str, bool], bool] = {}

    def vetted(self, result: Result, work: Work) -> Result:
        findings, room = [], _MOST_FINDINGS
        for finding in result.findings:
            offered = finding.fixes if room > 0 else ()
            room -= bool(offered)
            fixes = tuple(fix for fix in offered if self._helps(fix, finding, result, work))
            findings.append(replace(finding, fixes=fixes))
        return replace(result, findings=tuple(findings))

    def moved_by_fix(self, plan: Plan) -> dict[str, str]:
        """Where the ops are now that this plan moves, if it is a fix that was offered."""
        if not any(self._verdicts.get((plan.to_json(), cut)) for cut in (False, True)):
            return {}
        return {name: self.now.requested[name] for name in self._moves(self.now.with_plan(plan))}

    def _helps(self, fix: Fix, finding: Finding, before: Result, work: Work) -> bool:
        key = fix.plan.to_json(), finding.kind in NEEDLESS_CUTS
        if key not in self._verdicts:
            self._verdicts[key] = self._improves(self.now.with_plan(fix.plan), key[1], before, work)
        return self._verdicts[key]

    def _improves(self, fixed: Build, mends_a_cut: bool, before: Result, work: Work) -> bool:
        moves = self._moves(fixed)
        if any(self._before_fix.get(name) == target for name, target in moves.items()):
            return False
        if mends_a_cut:
            self._probe(fixed, moves, work)
        after = fixed.result(fixed.predict())
        if _stranded(after) - _stranded(before):
            return False
        if mends_a_cut:
            # Each such fix lowers this measure, so no chain of them comes back to its start.
            return _disorder(after) < _disorder(before)
        # A prediction knows nothing of accuracy. It can only tell that a fix changes nothing.
        shifts = any(
            node.actual != before.nodes.get(n, node).actual for n, node in after.nodes.items()
        )
        return shifts or not moves or _fallbacks(after) < _fallbacks(before)

    def _moves(self, fixed: Build) -> dict[str, str]:
        return {n: t for n, t in fixed.requested.items() if t != self.now.requested.get(n, t)}

    def _probe(self, fixed: Build, moves: Mapping[str, str], work: Work) -> None:
        """An op that has not been probed would count as taken."""
        engine, adapters = fixed.engine, registry.adapters(fixed.fitted)
        for target in set(moves.values()):
            units = [n for n, t in moves.items() if t == target and n in engine.model.reads]
            engine.probe({adapters[target]: units}, work)


def without_fixes(result: Result) -> Result:
    return replace(result, findings=tuple(replace(each, fixes=()) for each in result.findings))


def _stranded(result: Result) -> set[str]:
    """The ops on targets that the device does not have."""
    return {name for each in result.findings if each.kind == NOT_ON_DEVICE for name in each.nodes}


def _fallbacks(result: Result) -> int:
    return sum(node.fell_back for node in result.nodes.values())


def _disorder(result: Result) -> tuple[int, int, int]:
    cuts = sum(len(each.nodes) for each in result.findings if each.kind in NEEDLESS_CUTS)
    return _fallbacks(result), cuts, len(result.boundaries)
