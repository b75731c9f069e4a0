"""The search's goal, what it found, and each block's sensitivity."""

from hetq.plan import Plan
from hetq.ui.canvas.overlays import target_colours
from hetq.ui.panels import cost_charts
from hetq.ui.panels.markup import render
from hetq.ui.session.tab import Tab

_STAGES = {
    "calibrating": "Calibrating",
    "surveying": "Lowering each block on each target",
    "quantizing": "Quantizing repeated blocks",
    "simulating": "Trying each block alone",
    "timing": "Timing on this host",
    "searching": "Simulating placements",
}


def auto(tab: Tab) -> str:
    found, plan = tab.studio.searcher.about(tab.now.subject), tab.now.plan
    proposal = found.proposal
    plans = [candidate.plan for candidate in proposal.candidates] if proposal else []
    chosen = plans.index(proposal.plan) if proposal and proposal.plan in plans else None
    applied = next((n for n, each in enumerate(plans) if _own(each) == _own(plan)), None)
    given = {f"goal:{key}": f"{value:g}" for key, value in plan.require if isinstance(value, float)}
    return render(
        "panels/auto",
        found=found,
        proposal=proposal,
        typed=found.typed or {"goal:min_sqnr_db": "30"} | given | {"keep_rules": "on"},
        stage=found.progress and _STAGES.get(found.progress.stage, "Building the best so far"),
        own_rules=sum(not rule.auto for rule in plan.rules),
        chosen=chosen,
        applied=applied,
        colours=target_colours(plan, proposal.plan if proposal else None),
        trade_off=proposal and plans and cost_charts.trade_off(proposal, chosen, applied),
        heat_map=found.sensitivity and cost_charts.heat_map(found.sensitivity),
    )


def _own(plan: Plan) -> object:
    """What applying a plan that was found puts in place."""
    return [rule for rule in plan.rules if rule.auto], plan.require
