"""From a script's run to a project: its model, its samples, and its placement as a plan."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from hetq.backends import registry, stock
from hetq.errors import HetqError, InputError
from hetq.files import write_output
from hetq.graph.model import Graph, QParams
from hetq.inputs.sources import EXAMPLE
from hetq.plan import PORTABLE, Plan, Target
from hetq.plan.rules import with_selection
from hetq.results.result import Placement
from hetq.saving import Sources
from hetq.seen.mistakes import meant_for
from hetq.seen.notes import MODEL, SAMPLES, Trail
from hetq.seen.values import UNPLACED, Seen


def plan_of(trail: Trail, nodes: Mapping[str, Placement]) -> Plan:
    """Each op on the backend that ran it, in the scheme that is most like its quantization.

    Where the script did not get that far, an op goes where it was meant to.
    """
    backends = {name: each for name, each in trail.targets.items() if name in stock.BY_NAME}
    members: dict[str, list[str]] = defaultdict(list)
    for name, placement in nodes.items():
        home = placement.actual
        if home == UNPLACED:
            home = _intended(trail, name)
            backends.setdefault(home, Target(backend=home))
        members[home if home in backends else PORTABLE].append(name)
    targets, placed, forms = dict[str, Target](), dict[str, list[str]](), _forms(trail)
    for backend, target in backends.items():
        for rank, (scheme, ops) in enumerate(_by_scheme(trail, members[backend], forms, backend)):
            name = f"{backend}-{scheme}" if rank else backend
            placed[name] = ops
            targets[name] = _like(target, scheme, [forms[op][1] for op in ops if op in forms])
    cpus = (name for name in backends if registry.kind_of(name).on_cpu)
    default = next(cpus, PORTABLE)
    targets.setdefault(default, registry.PORTABLE_TARGET)
    plan = Plan(targets=targets, default=default)
    for name, ops in placed.items():
        if ops and name != default:
            plan = with_selection(plan, trail.graph, name, ops)
    return plan


def _intended(trail: Trail, op: str) -> str:
    turn = meant_for(trail, op) or next(iter(trail.turns), None)
    if turn and turn.target in stock.BY_NAME:
        return turn.target
    party = trail.quantizers.get(op) or next(iter(trail.quantizers.values()), None)
    return next((s.name for s in stock.BY_ID.values() if party and s.sdk == party.sdk), PORTABLE)


def _forms(trail: Trail) -> dict[str, tuple[QParams | None, QParams | None]]:
    """For each quantized op, the grids of its input and of its weight."""
    graph, forms = trail.quantized or Graph(()), {}
    for node in (node for node in graph.ops if node.kind == "op" and node.origin):
        given = [each for name in node.inputs if (each := graph.nodes[name]).kind == "dequantize"]
        inputs, weights = (
            [n.qparams for n in given if bool(n.inputs) is fed] for fed in (True, False)
        )
        # A float op may read another's dequantized result.
        quantized = weights or (inputs and node.origin in trail.quantizers)
        if quantized and (node.macs or node.origin not in forms):
            forms[node.origin or ""] = next(iter(inputs), None), next(iter(weights), None)
    return forms


def _by_scheme(
    trail: Trail,
    ops: list[str],
    forms: Mapping[str, tuple[QParams | None, QParams | None]],
    backend: str,
) -> list[tuple[str, list[str]]]:
    """The commonest first. Layers with weights decide, and any other op follows its input."""
    kind, graph = registry.kind_of(backend), trail.graph

    def scheme_of(op: str) -> str:
        if trail.quantizers and not trail.quantized:  # the script stopped before it converted
            return next(iter(kind.schemes))
        given, weight = forms.get(op, (None, None))
        bits = weight and (weight.qmax - weight.qmin).bit_length()

        def likeness(name: str) -> tuple[bool, ...]:
            scheme = kind.scheme_named(name)
            wide = bool(given and given.qmax - given.qmin > 255)
            alike = scheme.dynamic == bool(given and given.dynamic), scheme.is_wide == wide
            floats = not (given or weight or scheme.activations or scheme.weight_bits)
            same = bool(scheme.activations) == bool(given)
            return same, *alike, scheme.weight_bits == bits, floats and name == "none"

        return max(kind.schemes, key=likeness)

    layers = [op for op in ops if graph.nodes[op].macs and graph.nodes[op].weights]
    deciding = layers or [op for op in ops if op in forms] or ops
    schemes = {op: scheme_of(op) for op in deciding}
    [(usual, _)] = Counter(schemes.values()).most_common(1) or [(scheme_of(""), 0)]
    groups: dict[str, list[str]] = {usual: []}
    for op in ops:
        near = (schemes[name] for name in graph.nodes[op].inputs if name in schemes)
        groups.setdefault(schemes.setdefault(op, next(near, usual)), []).append(op)
    return list(groups.items())


def _like(target: Target, scheme: str, weights: list[QParams | None]) -> Target:
    options, scales = dict(target.options), {len(each.scales) for each in weights if each}
    if scales == {1} and "per_channel" in registry.kind_of(target.backend).Options.model_fields:
        options["per_channel"] = False
    return Target(backend=target.backend, options=options, quantization=scheme)


def save(seen: Seen, folder: str | os.PathLike[str], *, replace: bool = False) -> Sources:
    """Writes the chosen method's model, calibration samples and plan."""
    if not (kept := seen.method.kept):
        raise HetqError(f"{seen.name} left no exported model to go on from.")
    folder, stem = Path(folder), Path(seen.name).stem
    model, samples, plan = folder / f"{stem}.pt2", folder / SAMPLES, folder / "plan.json"
    if there := [file for file in (model, samples, plan) if file.exists() and not replace]:
        raise InputError(f"{there[0]} exists already. Save to another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    write_output(model, (kept / MODEL).read_bytes())
    write_output(plan, seen.result.plan.to_json().encode())
    if not (kept / SAMPLES).exists():
        # Without calibration the script had only the example too.
        return Sources(str(model), EXAMPLE, str(plan))
    write_output(samples, (kept / SAMPLES).read_bytes())
    return Sources(str(model), str(samples), str(plan))
