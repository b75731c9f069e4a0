"""Where a program and its device disagree."""

from collections import defaultdict
from collections.abc import Iterator

from hetq.analysis import fitting, fixes
from hetq.analysis.needs import missing_operators, overflows, used_adapters
from hetq.analysis.placed import PlacedModel
from hetq.backends import registry
from hetq.backends.contract.deploying import deploying
from hetq.backends.devices import Profile
from hetq.ir.program import DELEGATE, Spec
from hetq.results.needs import MEMORIES, Needs
from hetq.results.result import NOT_ON_DEVICE, Finding
from hetq.results.wording import naming
from hetq.trees import leaves


def lacking_targets(now: PlacedModel) -> Iterator[Finding]:
    if not (profile := registry.profile_of(now.plan)):
        return
    for lack in fitting.lacks(profile, used_adapters(now)):
        parts = (part for part in now.partition.parts if part.target == lack.target)
        nodes = tuple(unit for part in parts for unit in part.region.units)
        yield Finding(
            "error",
            NOT_ON_DEVICE,
            nodes,
            f"{profile.title} {lack.why}, so it cannot run {naming(now.graph, nodes)} on "
            f"{lack.target}. Change that target, move its ops, or pick another device.",
            fixes=(*fixes.to_takers(now, nodes),),
        )


def dynamic_drawbacks(now: PlacedModel) -> Iterator[Finding]:
    nodes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for part in now.partition.parts if now.model.input_symbols else ():
        if drawback := deploying(part.region.adapter.kind).dynamic_drawback:
            specs = leaves(tuple(now.model.region(part.region.units).inputs.values()))
            sizes = (size for spec in specs if isinstance(spec, Spec) for size in spec.shape)
            if not all(isinstance(size, int) for size in sizes):
                nodes[part.target, drawback] += part.region.units
    for (target, drawback), names in nodes.items():
        message = (
            f"The inputs of {naming(now.graph, names)} on {target} have dynamic sizes, and "
            f"{drawback}. Export the model with fixed sizes to avoid that."
        )
        yield Finding("warning", "dynamic-size", tuple(names), message)


def unmet_needs(now: PlacedModel, needs: Needs) -> Iterator[Finding]:
    """What shows only once the program has been emitted."""
    if profile := registry.profile_of(now.plan):
        yield from _lacking_kernels(now, profile, needs)
        yield from _lacking_room(profile, needs)
    elif needs.backends and not needs.devices:
        message = (
            f"No known device has all that the program needs: {needs.linked}, with these "
            "targets' options. Pick a device, or write a profile of your own."
        )
        yield Finding("warning", "no-device", (), message)


def _lacking_kernels(now: PlacedModel, profile: Profile, needs: Needs) -> Iterator[Finding]:
    steps = [s for part in now.partition.parts for s in part.lowered.edge.steps if s.op != DELEGATE]
    for operator, library in missing_operators(profile, needs).items():
        base = operator.partition("::")[2].partition(".")[0]
        origins = (step.origin for step in steps if step.base == base)
        nodes = tuple(dict.fromkeys(name for name in origins if name in now.graph.nodes if name))
        message = (
            f"{naming(now.graph, nodes) if nodes else 'The program'} needs {operator} from the "
            f"{library} kernels, which {profile.title} does not have."
        )
        if library in now.model.custom:
            advice = f"Link your kernel into its runtime, and list {library} in its profile."
            yield Finding("warning", NOT_ON_DEVICE, nodes, f"{message} {advice}")
        else:
            advice = "Place the op on a target that takes it, or write it with other ops."
            yield Finding("error", NOT_ON_DEVICE, nodes, f"{message} {advice}")


def _lacking_room(profile: Profile, needs: Needs) -> Iterator[Finding]:
    over = dict(overflows(profile, needs))
    for memory, size in over.items():
        message = (
            f"{profile.title} has {size:,} bytes of {MEMORIES[memory]}, but the program needs "
            f"{needs.bytes_in(memory):,}: {needs.itemized(memory)}."
        )
        yield Finding("error", "does-not-fit", (), message)
    sram = profile.memory.sram_bytes
    if sram is not None and "sram" not in over and needs.sram_bytes > sram:
        message = (
            f"The program fits the {sram:,} bytes of SRAM of {profile.title} only if the firmware "
            f"puts ExecuTorch's arena, which has {needs.arena_bytes:,}, in DRAM."
        )
        yield Finding("warning", "does-not-fit", (), message)
