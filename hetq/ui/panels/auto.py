"""The search's goal, what it found, and each block's sensitivity."""

from hetq.errors import InputError
from hetq.plan import Plan
from hetq.results.proposal import Goal
from hetq.ui.panels import cost_charts
from hetq.ui.panels.markup import render
from hetq.ui.session.searcher import Searched
from hetq.ui.session.tab import Tab

_STAGES = {
    "calibrating": "Calibrating",
    "surveying": "Lowering each block on each target",
    "quantizing": "Quantizing repeated blocks",
    "simulating": "Trying each block alone",
    "timing": "Timing on this host",
    "searching": "Simulating placements",
}
_OBJECTIVES = {"time": "fastest", "size": "smallest", "error": "most accurate"}


def auto(tab: Tab) -> str:
    found, plan = tab.studio.searcher.about(tab.now.subject), tab.now.plan
    proposal = found.proposal
    plans = [candidate.plan for candidate in proposal.candidates] if proposal else []
    chosen = plans.index(proposal.plan) if proposal and proposal.plan in plans else None
    applied = next((n for n in range(len(plans)) if _in_use(found, plan, n)), None)
    limits = {f"goal:{key}": value for key, value in plan.require if isinstance(value, int | float)}
    speaks = bool(tab.now.project and tab.now.project.speaks)
    usual = {"goal:max_kl": 0.3} if speaks else {"goal:min_sqnr_db": 30}
    floor = {} if plan.require.max_top1_drop is not None else usual
    return render(
        "panels/auto",
        tab=tab,
        found=found,
        proposal=proposal,
        typed={**floor, **limits, "keep_rules": "on", **found.typed, **tab.drafts.of("goal")},
        unused="goal:min_sqnr_db" if speaks else "goal:max_kl",
        objectives=_OBJECTIVES,
        hints={"goal:seconds": Goal().seconds, **limits},
        stage=found.progress and _STAGES.get(found.progress.stage, "Building the best so far"),
        own_rules=sum(not rule.auto for rule in plan.rules),
        chosen=chosen,
        applied=applied,
        colours=tab.now.colours(proposal.plan if proposal else None),
        trade_off=proposal and plans and cost_charts.trade_off(proposal, chosen, applied),
        heat_map=found.sensitivity and cost_charts.heat_map(found.sensitivity),
    )


def _in_use(found: Searched, plan: Plan, index: int) -> bool:
    """Whether applying a candidate would change nothing."""
    try:
        merged = found.applied_to(plan, index)
    except InputError:
        return False
    return (set(merged.rules), merged.require) == (set(plan.rules), plan.require)
