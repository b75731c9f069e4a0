"""The changes to a plan that findings offer."""

from collections.abc import Collection, Iterator

from hetq.analysis.placed import PlacedModel
from hetq.backends import registry
from hetq.plan import Plan, Target
from hetq.plan.rules import with_selection
from hetq.results.result import Fix


def move(
    now: PlacedModel, nodes: Collection[str], target: str, label: str | None = None
) -> Iterator[Fix]:
    possible = now.state != "predicted" and target in now.plan.targets
    if possible and any(now.requested[name] != target for name in nodes):
        yield Fix(label or f"Move to {target}", with_selection(now.plan, now.graph, target, nodes))


def keep_in_float(now: PlacedModel, nodes: Collection[str]) -> Iterator[Fix]:
    yield from _retarget(now, nodes, registry.FLOAT_TARGET, "cpu_float", "Keep in float")


def run_on_portable(now: PlacedModel, nodes: Collection[str]) -> Iterator[Fix]:
    yield from _retarget(
        now, nodes, registry.PORTABLE_TARGET, "portable", "Run on portable kernels"
    )


def widen(now: PlacedModel, nodes: Collection[str], target: str) -> Iterator[Fix]:
    """To 16-bit activations, where the target's backend has them."""
    current = now.plan.targets.get(target)
    if current and (wide := registry.widened(current)):
        yield from _retarget(now, nodes, wide, f"{target}_16", "Go to 16 bits")


def _retarget(
    now: PlacedModel, nodes: Collection[str], wanted: Target, name: str, label: str
) -> Iterator[Fix]:
    """Uses the plan's own target of this kind, or else adds one."""
    if now.state == "predicted":
        return
    plan: Plan = now.plan
    adapter = registry.adapter(wanted, plan.rewrites)
    if existing := next((n for n, a in registry.adapters(plan).items() if a == adapter), None):
        yield from move(now, nodes, existing, f"{label} ({existing})")
        return
    while name in plan.targets:
        name += "_"
    plan = plan.model_copy(update={"targets": {**plan.targets, name: wanted}})
    yield Fix(f"{label} (adds {name})", with_selection(plan, now.graph, name, nodes))


def to_takers(now: PlacedModel, nodes: Collection[str]) -> Iterator[Fix]:
    """To the other targets whose probes took these ops."""
    for target in now.takers(nodes)[:2] if now.state != "predicted" else ():
        yield from move(now, nodes, target)
