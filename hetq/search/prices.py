"""What each choice costs, and what two choices save by being side by side."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from pydantic import NonNegativeFloat, TypeAdapter, ValidationError

from hetq.analysis.cost import time_on_host
from hetq.analysis.cost.spans import Pricing, shown, speed_of
from hetq.backends import registry
from hetq.compile.engine import Engine
from hetq.errors import InputError
from hetq.files import write_output
from hetq.ir.describe import macs
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Weight
from hetq.jobs.job import Work, key_of
from hetq.partition.probes import structure
from hetq.partition.settle import Part
from hetq.plan import Plan
from hetq.results.costs import Span
from hetq.run.runners import runner_of
from hetq.run.timing import Times
from hetq.search.blocks import Units
from hetq.search.survey import Choice, Lowering, lower_each

HOST, UNPRICED, DEVICE, BYTES, DELEGATES = range(5)
"""The entries of a price. A span counts for one of the first three, which are never added."""
TIERS = (HOST, UNPRICED, DEVICE)
TIES = {HOST: 0.04, UNPRICED: 1e-3, DEVICE: 1e-3, BYTES: 1e-3}
"""Within this share, two prices are the same in one tier, and the next one decides."""
Price = np.ndarray
_PAIRS = 2
"""How many pairs of blocks are also timed as one, to learn what a cut costs on this host."""
_DOUBT = 0.03
"""Timings differ by this share by chance, which must not be reason enough for a cut."""
_SHARED_BYTES = 16 << 10
_STORED = TypeAdapter(dict[str, dict[str, NonNegativeFloat]])


def price_of(spans: Iterable[Span]) -> Price:
    price = np.zeros(5)
    for span in spans:
        if span.device:
            price[DEVICE] += span.device.seconds
        elif span.host:
            price[HOST] += span.host.seconds
        elif span.kind != "transfer":
            price[UNPRICED] += span.nbytes
        price[DELEGATES] += span.kind == "delegate"
    return price


@dataclass(frozen=True)
class Prices:
    alone: Mapping[Choice, Price]
    saved: Mapping[tuple[Choice, Choice], Price]
    """Where the first feeds the second."""
    spans: Mapping[Choice, Sequence[Span]]
    tiers: tuple[int, ...]
    """The entries that are minimized, in turn."""

    def cheaper(self, first: Price, second: Price, share: float = 1.0) -> bool:
        """Whether it is under this share of the second, in the first tier in which they differ."""
        tiers = [tier for tier in self.tiers if first[tier] or second[tier]]
        for tier in tiers:
            if tier == tiers[-1] or not math.isclose(first[tier], second[tier], rel_tol=TIES[tier]):
                return bool(first[tier] < share * second[tier] * (1 - 1e-9))
        return False

    def of(self, choices: Iterable[Choice]) -> Price:
        chosen = set(choices)
        saved = (price for pair, price in self.saved.items() if chosen.issuperset(pair))
        return sum((self.alone[choice] for choice in sorted(chosen)), np.zeros(5)) - sum(saved)


class Stopwatch:
    """Times parts on this host, unless a file of earlier timings has them."""

    def __init__(self, engine: Engine, file: Path | None) -> None:
        self._engine, self._file = engine, file
        self._known: dict[str, Times] = {}
        try:
            if file and file.exists():
                self._known = _STORED.validate_json(file.read_bytes())
        except (OSError, ValidationError):
            raise InputError(f"{file} is not a file of timings that hetq wrote.") from None

    def times(self, plan: Plan, parts: Sequence[Part], work: Work) -> list[Times]:
        if not _needs_timing(plan):
            return [{} for _ in parts]  # everything that could be timed has a figure already
        keys = list(map(self._key, parts))
        if due := {k: part for k, part in zip(keys, parts, strict=True) if k not in self._known}:
            measured = time_on_host(self._engine, list(due.values()), work)
            self._known |= dict(zip(due, measured, strict=True))
            if self._file:
                write_output(self._file, _STORED.dump_json(self._known))
        return [self._known[key] for key in keys]

    def _key(self, part: Part) -> str:
        return key_of(structure(self._engine.model, part.region.units), part.region)


def prices(
    engine: Engine,
    plan: Plan,
    blocks: Sequence[Units],
    choices: Mapping[Choice, Lowering],
    stopwatch: Stopwatch | None,
    work: Work,
) -> Prices:
    """Without a `stopwatch`, it is size that counts."""
    model = engine.model
    traffic = _traffic(model, blocks)
    timed = stopwatch and _needs_timing(plan)
    pairs = list(_telling_pairs(model, blocks, choices, traffic)) if timed else []
    joined = lower_each(engine, plan, ((blocks[n] + blocks[n + 1], t) for n, t in pairs), work)
    lowerings = list(dict.fromkeys([*choices.values(), *joined.values()]))
    parts = [part for each in lowerings for part in each.parts]
    times = iter(stopwatch.times(plan, parts, work) if stopwatch else [{} for _ in parts])
    spans = {
        each: [
            span
            for number, part in enumerate(each.parts)
            for span in Pricing(model, plan, part, number, next(times)).spans()
        ]
        for each in lowerings
    }
    sides = {c: _Sides(model, each, spans[each]) for c, each in choices.items()}
    alone = {c: price_of(spans[each]) + _size(each) for c, each in choices.items()}

    def saving(first: Choice, second: Choice, per_byte: Mapping[str, Price]) -> Price:
        nbytes, before, after = traffic[first[0], second[0]], sides[first], sides[second]
        leaving = nbytes / sum(n for (source, _), n in traffic.items() if source == first[0])
        entering = nbytes / after.entering_bytes
        if before.last is None or after.first is None:
            return np.zeros(5)
        if before.last.target != after.first.target:
            integers = _passes_integers(before.last) and _passes_integers(after.first)
            kinds: Sequence[str] = ("conversion",) if integers and plan.handoff != "float" else ()
            return leaving * before.leaving(kinds) + entering * after.entering(kinds)
        kinds = ("conversion", "transfer")
        saved = leaving * before.leaving(kinds) + entering * after.entering(kinds)
        saved += nbytes * per_byte.get(after.first.target, 0)
        if first[0] + 1 == second[0]:
            speed = speed_of(plan, after.first.target, after.first.region.adapter.kind.on_cpu)
            saved[DEVICE] += speed.call_us / 1e6 if speed else 0
            saved[DELEGATES] += 1
            saved[HOST] += _DOUBT * min(alone[first][HOST], alone[second][HOST])
        return saved

    # A delegate that is timed has its own conversions and changes of layout inside it.
    gains: dict[str, Price] = defaultdict(lambda: np.zeros(5))
    crossed: dict[str, int] = defaultdict(int)
    for number, target in pairs:
        if both := joined.get((blocks[number] + blocks[number + 1], target)):
            first, second = (number, target), (number + 1, target)
            apart = alone[first] + alone[second] - saving(first, second, {})
            gains[target] += (apart - price_of(spans[both])) * np.isin(range(5), TIERS)
            crossed[target] += traffic[number, number + 1]
    per_byte = {target: gain.clip(0) / crossed[target] for target, gain in gains.items()}

    by_block = defaultdict(list)
    for choice in choices:
        by_block[choice[0]].append(choice)
    saved = {
        # An estimate from other blocks must not make these ones free.
        (first, second): np.minimum(price, (alone[first] + alone[second]) / 2)
        for source, user in traffic
        for first in by_block[source]
        for second in by_block[user]
        if (price := saving(first, second, per_byte)).any()
    }
    for pair, nbytes in _stored_once(blocks, choices):
        saved[pair] = saved.get(pair, 0) + nbytes * (np.arange(5) == BYTES)
    own = {choice: spans[each] for choice, each in choices.items()}
    return Prices(alone, saved, own, TIERS if stopwatch else (BYTES,))


def _stored_once(
    blocks: Sequence[Units], choices: Mapping[Choice, Lowering]
) -> Iterator[tuple[tuple[Choice, Choice], int]]:
    """The bytes that two blocks have in common, as a tied table and its head may."""
    holders: dict[tuple[str, int], dict[Choice, None]] = defaultdict(dict)
    for choice, lowering in choices.items():
        own = lowering.parts if lowering.units == blocks[choice[0]] else ()  # and not a twin's
        for program in (part.lowered.quantized for part in own):
            for weight in (weight for step in program.steps for weight in step.find(Weight)):
                holders[weight.key, program.nbytes(weight.spec)][choice] = None
    for (_, nbytes), held in holders.items():
        if nbytes >= _SHARED_BYTES and len({number for number, _ in held}) == 2:
            yield from (
                (pair, nbytes) for pair in combinations(held, 2) if pair[0][0] != pair[1][0]
            )


def _needs_timing(plan: Plan) -> bool:
    here = {name: each for name, each in registry.adapters(plan).items() if runner_of(each).whole}
    return not (plan.device.cpu and all(speed_of(plan, n, here[n].kind.on_cpu) for n in here))


class _Sides:
    """How a lowered block begins and ends."""

    def __init__(self, model: FloatModel, lowering: Lowering, spans: Sequence[Span]) -> None:
        whole = model.region(lowering.units)
        self._spans = spans
        self._inputs = {shown(model, name) for name in whole.inputs}
        self._outputs = {shown(model, name) for name in whole.returned}
        self.entering_bytes = max(1, whole.nbytes(list(whole.inputs.values())))
        working = [s for s in spans if s.kind == "delegate" or (s.kind == "portable" and s.nbytes)]
        self.first, self.last = (
            lowering.parts[span.region] if span and span.kind == "delegate" else None
            for span in (working[0] if working else None, working[-1] if working else None)
        )

    def entering(self, kinds: Sequence[str]) -> Price:
        return price_of(s for s in self._spans if s.kind in kinds and s.tensor in self._inputs)

    def leaving(self, kinds: Sequence[str]) -> Price:
        return price_of(s for s in self._spans if s.kind in kinds and s.tensor in self._outputs)


def _passes_integers(part: Part) -> bool:
    adapter = part.region.adapter
    return adapter.create().passes_integers and adapter.scheme in adapter.kind.activations


def _size(lowering: Lowering) -> Price:
    price = np.zeros(5)
    for part in lowering.parts:
        edge = part.lowered.edge
        weights = {weight.key: weight.spec for step in edge.steps for weight in step.find(Weight)}
        delegates = (edge.by_name[call].args[0].nbytes for call in part.lowered.delegates)
        price[BYTES] += sum(delegates) + edge.nbytes(list(weights.values()))
    return price


def _traffic(model: FloatModel, blocks: Sequence[Units]) -> dict[tuple[int, int], int]:
    """The bytes that each block passes to each other."""
    home = {unit: number for number, units in enumerate(blocks) for unit in units}
    traffic: dict[tuple[int, int], int] = defaultdict(int)
    for number, units in enumerate(blocks):
        for name, value in model.region(units).inputs.items():
            if name in model.units and (nbytes := model.program.nbytes(value)):
                traffic[home[model.units[name]], number] += nbytes
    return dict(traffic)


def _telling_pairs(
    model: FloatModel,
    blocks: Sequence[Units],
    choices: Mapping[Choice, Lowering],
    traffic: Mapping[tuple[int, int], int],
) -> Iterator[Choice]:
    """For each target that is timed, the neighbours whose cut is the largest beside their work."""
    work = [sum(macs(model.program, s) for u in units for s in model.steps[u]) for units in blocks]
    found = defaultdict(list)
    for (number, target), lowering in choices.items():
        timed = any(
            p.target == target and runner_of(p.region.adapter).whole for p in lowering.parts
        )
        if timed and (number + 1, target) in choices and (number, number + 1) in traffic:
            found[target].append(number)
    for target, numbers in found.items():
        numbers.sort(key=lambda n: (work[n] + work[n + 1]) / traffic[n, n + 1])
        yield from ((number, target) for number in numbers[:_PAIRS])
