"""A partition in the user's terms: where each of their ops runs, and what passes between them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from hetq.analysis.boundaries import boundaries
from hetq.calibrate.statistics import Stats
from hetq.graph.model import Graph, QParams
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Compiled, Ref
from hetq.link.handoffs import Handoffs, plan_handoffs
from hetq.partition.regions import cut
from hetq.partition.settle import Departure, Part, Partition
from hetq.plan import PORTABLE, Plan
from hetq.results.result import Boundary, Delegate, Placement, State

_lineages: WeakKeyDictionary[Graph, tuple[dict[str, str | None], dict[str | None, list[str]]]]
_lineages = WeakKeyDictionary()


def _lineage(
    graph: Graph, model: FloatModel
) -> tuple[Mapping[str, str | None], Mapping[str | None, list[str]]]:
    """The unit that each op goes with, and the reverse. An idle op follows its first input."""
    if graph not in _lineages:
        leaders: dict[str, str | None] = {}
        followers: dict[str | None, list[str]] = {}
        for node in graph.ops:
            near = (leaders.get(source) for source in node.inputs)
            leaders[node.name] = model.owners.get(node.name) or next(filter(None, near), None)
            followers.setdefault(leaders[node.name], []).append(node.name)
        _lineages[graph] = leaders, followers
    return _lineages[graph]


@dataclass(frozen=True)
class PlacedModel:
    graph: Graph
    model: FloatModel
    plan: Plan
    requested: Mapping[str, str]
    partition: Partition
    state: State
    remembered: Mapping[object, Mapping[str, QParams]]
    """By adapter, the output qparams that earlier lowerings found. They fill in a prediction."""
    takers: Callable[[Collection[str]], list[str]]
    """The plan's targets that are known to take all of these ops."""
    stats: Mapping[str, Stats]
    linked: Handoffs | None = None
    """The hand-offs that the parts have been given, once verified."""

    @cached_property
    def part_of(self) -> Mapping[str, Part]:
        return {unit: part for part in self.partition.parts for unit in part.region.units}

    @property
    def leaders(self) -> Mapping[str, str | None]:
        return _lineage(self.graph, self.model)[0]

    @property
    def followers(self) -> Mapping[str | None, list[str]]:
        return _lineage(self.graph, self.model)[1]

    def journey(self, unit: str) -> tuple[Departure, ...]:
        """Each target that turned the unit down, the one whose region it stays in included."""
        moves, part = self.partition.moves.get(unit, ()), self.part_of.get(unit)
        if part and unit in part.answer.verdicts.rejected:
            return (*moves, Departure(part.target, part.answer.verdicts.rejected[unit]))
        return moves

    def actual(self, unit: str) -> str:
        part = self.part_of.get(unit)
        return part.target if part and unit not in part.answer.verdicts.rejected else PORTABLE

    @cached_property
    def calls(self) -> list[tuple[int, str, tuple[str, ...], Compiled | None]]:
        """For each delegate in running order: its part's number, step, units and code."""
        calls: list[tuple[int, str, tuple[str, ...], Compiled | None]] = []
        for number, part in enumerate(self.partition.parts):
            if lowered := part.answer.lowered:
                for call, units in lowered.delegates.items():
                    calls.append((number, call, units, lowered.edge.by_name[call].args[0]))
            elif part.region.adapter.kind.name != PORTABLE:
                calls += [(number, "", units, None) for units in self._likely_delegates(part)]
        return calls

    def _likely_delegates(self, part: Part) -> list[tuple[str, ...]]:
        rejected = part.answer.verdicts.rejected
        if not rejected:
            return [part.region.units]
        taken = {unit: unit not in rejected for unit in part.region.units}
        reads = {unit: [s for s in self.model.reads[unit] if s in taken] for unit in taken}
        return [units for is_taken, units in cut(reads, taken) if is_taken]

    @cached_property
    def delegates(self) -> tuple[Delegate, ...]:
        parts, owners, followers = self.partition.parts, self.model.owners, self.followers
        return tuple(
            Delegate(
                parts[number].target,
                tuple(name for unit in units for name in followers.get(unit, ()) if name in owners),
                *((compiled.nbytes, compiled.rescales) if compiled else ()),
            )
            for number, _, units, compiled in self.calls
        )

    @cached_property
    def placements(self) -> dict[str, Placement]:
        home = {unit: index for index, call in enumerate(self.calls) for unit in call[2]}
        parts, leaders, owners = self.partition.parts, self.leaders, self.model.owners
        remarkable = set(self.partition.moves).union(
            *(part.answer.verdicts.rejected.keys() | part.answer.verdicts.partly for part in parts)
        )
        outputs = {id(part): self.output_qparams(part) for part in parts}
        placements = {}
        for node in self.graph.ops:
            name, unit = node.name, leaders[node.name] or ""
            requested, part = self.requested[name], self.part_of.get(unit)
            plain = part is not None and unit not in remarkable and part.target == requested
            actual = requested if plain or not unit else self.actual(unit)
            lowered = part and part.answer.lowered
            placements[name] = Placement(
                name,
                node.module,
                node.op,
                requested,
                actual,
                None if plain else self._reason(name, unit, actual),
                self.state != "predicted" or lowered is not None,
                home.get(unit) if name in owners else None,
                outputs[id(part)].get(name) if part else None,
                lowered.input_qparams.get(name, {}) if lowered else {},
                unit in self.model.fused,
            )
        return placements

    def output_qparams(self, part: Part) -> Mapping[str, QParams]:
        if part.answer.lowered:
            return part.answer.lowered.output_qparams
        return self.remembered.get(part.region.adapter, {})

    def _reason(self, name: str, unit: str, actual: str) -> str | None:
        if name != unit:
            moved = actual != self.requested[name]
            return f"It does no work of its own, so it goes with {unit}." if moved else None
        said = [f"Not on {m.target}, because {m.rejection.reason}." for m in self.journey(unit)]
        part = self.part_of.get(unit)
        if part and (partly := part.answer.verdicts.partly.get(unit)):
            said.append(f"Partly on portable kernels, because {partly.reason}.")
        return " ".join(said) or None

    @cached_property
    def boundaries(self) -> tuple[Boundary, ...]:
        return tuple(boundaries(self))

    @cached_property
    def handoffs(self) -> Handoffs | None:
        """None until every region has been lowered."""
        parts = self.partition.parts
        if self.linked or not all(part.answer.lowered for part in parts):
            return self.linked
        return plan_handoffs(self.model, self.plan, parts)

    @property
    def ends(self) -> Mapping[str, QParams]:
        """The model's inputs and outputs that the parts, as they stand, have as integers."""
        return self.linked.ends if self.linked else {}

    @property
    def quantized_io(self) -> dict[str, QParams]:
        ends, nodes = self.handoffs.ends if self.handoffs else {}, self.graph.nodes.values()
        inputs = (node.name for node in nodes if node.kind == "input")
        outputs = (node.name for node in nodes if node.kind == "output")
        returned = (out.name for out in self.model.outputs if isinstance(out, Ref))
        given = zip(inputs, self.model.inputs, strict=False)
        pairs = (*given, *zip(outputs, returned, strict=False))
        return {shown: ends[name] for shown, name in pairs if name in ends}
