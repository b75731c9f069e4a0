"""The accuracy of a placement without lowering it: quantized blocks run in torch, among float."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hetq.analysis.verify.tally import Evaluation, Tally, compared
from hetq.calibrate.samples import Samples
from hetq.compile.engine import Engine
from hetq.compile.job import Lower
from hetq.compile.row_scales import as_it_runs
from hetq.ir import ops
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Program, Ref, Step, Weight, map_leaves
from hetq.ir.roles import roles
from hetq.ir.stored import StoredModel, float_values
from hetq.ir.tensors import Contents
from hetq.jobs.job import Work
from hetq.jobs.scheduler import intact
from hetq.jobs.worker import checkpoint
from hetq.results.accuracy import Accuracy
from hetq.search.blocks import Units
from hetq.search.survey import Choice, Lowering

_SHARE = 6
"""Placements in one job. They share its run of the float model."""


@dataclass(frozen=True)
class Piece:
    """A block's quantized regions, each with the model's tensors that it returns."""

    programs: tuple[tuple[Program, tuple[str, ...]], ...]
    contents: tuple[bytes, ...]


@dataclass(frozen=True)
class Quantize:
    """A job: the first half of lowering each of a block's regions."""

    regions: Sequence[Lower]
    timeout: float

    def __call__(self) -> Piece:
        from hetq.compile.lower import quantize_region
        from hetq.upstream.shortcuts import shortcuts

        snapshot, programs = self.regions[0].snapshot, []
        contents = snapshot.contents()
        for job in self.regions:
            source, backend = snapshot.model.region(job.region.units), job.region.adapter.create()
            with shortcuts(checkpoint):
                program, _ = quantize_region(job, source, contents, backend)
            programs.append((as_it_runs(program, backend), source.returned))
        return Piece(tuple(programs), (pickle.dumps(contents.added, pickle.HIGHEST_PROTOCOL),))


class _Folding(Interpreter):
    """Dequantizes each weight once, however many samples it runs."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._weights: dict[int, Any] = {}

    def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if step.reads or step.base not in ops.DEQUANTIZE:
            return super().call(step, args, kwargs)
        if id(step) not in self._weights:
            self._weights[id(step)] = super().call(step, args, kwargs)
        return self._weights[id(step)]


@dataclass(frozen=True)
class Compare:
    """A job: the model against itself with some blocks replaced, for each of `placements`."""

    snapshot: StoredModel
    blocks: Sequence[Units]
    placements: Sequence[Mapping[int, Piece]]
    samples: Samples
    positions: Sequence[int]
    labels: Mapping[int, Any]
    keep: bool

    def __call__(self) -> list[Tally]:
        model = self.snapshot.model
        pieces = (piece for placement in self.placements for piece in placement.values())
        contents = self.snapshot.with_added(part for piece in pieces for part in piece.contents)
        floats = [model.region(units) for units in self.blocks]
        outputs = [output.name for output in model.outputs if isinstance(output, Ref)]
        names = sorted({*outputs, *(name for block in floats for name in block.inputs)})
        calls = (self.samples[position] for position in self.positions)
        tallies: list[list[Tally]] = [[] for _ in self.placements]
        jobs, run = roles(model), _Folding(contents).run

        def returned(values: Mapping[str, Any]) -> list[Any]:
            held = map_leaves(model.outputs, Weight, lambda weight: contents[weight.key])
            return [values[out.name] if isinstance(out, Ref) else out for out in held]

        for position, exact in zip(
            self.positions, float_values(model, contents, names, calls), strict=True
        ):
            for index, placement in enumerate(self.placements):
                checkpoint()
                values = dict(zip(names, exact, strict=True))
                wanted, label = returned(values), self.labels.get(position)
                for number in range(min(placement, default=len(floats)), len(floats)):
                    piece, plain = placement.get(number), floats[number]
                    for program, gives in piece.programs if piece else [(plain, plain.returned)]:
                        results = run(program, [values[name] for name in program.inputs])
                        values.update(zip(gives, results, strict=True))
                got = returned(values)
                tallies[index].append(compared(position, jobs, wanted, got, label, self.keep))
        return list(map(Tally.sum, tallies))


def _already(lowering: Lowering, units: Units) -> Piece | None:
    """The block that was lowered for its kind has been quantized on the way."""
    if lowering.units != units:
        return None
    lowered = [part.answer.lowered for part in lowering.parts if part.answer.lowered]
    programs = tuple((one.quantized, one.gives) for one in lowered)
    return Piece(programs, tuple(one.contents for one in lowered))


class Judge:
    def __init__(
        self,
        engine: Engine,
        blocks: Sequence[Units],
        choices: Mapping[Choice, Lowering],
        data: Evaluation,
        work: Work,
    ) -> None:
        self._engine, self._blocks, self._data, self._work = engine, blocks, data, work
        regions = {
            choice: lowering.regions(blocks[choice[0]]) for choice, lowering in choices.items()
        }
        self._keys = {
            choice: engine.key("quantize", each)
            for choice, each in regions.items()
            if any(region.adapter.scheme != "none" for region in each)
        }
        self._pieces: dict[str, Piece] = {}
        jobs = {}
        for choice, key in self._keys.items():
            if piece := _already(choices[choice], blocks[choice[0]]) or engine.cache.get(key):
                self._pieces[key] = piece
            else:
                lowerings = list(map(engine.job, regions[choice]))
                jobs[key] = Quantize(lowerings, sum(job.timeout for job in lowerings))
        made = intact(engine.scheduler.run(jobs, work, "quantizing"), "quantizing")
        for key, piece in zip(jobs, made, strict=True):
            engine.cache.put(key, piece)
            self._pieces[key] = piece

    def each_alone(
        self, choices: Sequence[Choice], positions: Sequence[int]
    ) -> dict[Choice, Accuracy]:
        """With only that block quantized."""
        keys = [self._key([choice], positions) for choice in choices]
        known = {key: self._engine.cache.get(key) for key in keys}
        due = list({k: c for k, c in zip(keys, choices, strict=True) if not known[k]}.items())
        shares = [dict(due[n : n + _SHARE]) for n in range(0, len(due), _SHARE)]
        jobs = {
            self._engine.key(*share): self._job([[c] for c in share.values()], positions)
            for share in shares
        }
        for share, tallies in zip(shares, self._run(jobs, self._work), strict=True):
            for key, tally in zip(share, tallies, strict=True):
                self._engine.cache.put(key, tally)
                known[key] = tally
        return {c: self._accuracy(known[key]) for c, key in zip(choices, keys, strict=True)}

    def together(self, choices: Sequence[Choice], positions: Sequence[int]) -> Accuracy:
        engine = self._engine
        if (tally := engine.cache.get(key := self._key(choices, positions))) is None:
            halves = [positions] if engine.model.state else [positions[::2], positions[1::2]]
            jobs = {engine.key(key, half): self._job([choices], half) for half in halves if half}
            parts = self._run(jobs, Work(self._work.current))
            engine.cache.put(key, tally := Tally.sum([part for [part] in parts]))
        return self._accuracy(tally)

    def _accuracy(self, tally: Tally) -> Accuracy:
        return self._data.accuracy(self._engine.model, tally, "simulated")

    def _key(self, choices: Sequence[Choice], positions: Sequence[int]) -> str:
        pieces = [self._keys[choice] for choice in choices if choice in self._keys]
        labels = [label.tolist() for label in self._labels(positions).values()]
        data = self._data.samples.digest, bool(self._data.metric)
        return self._engine.key("judge", pieces, data, positions, labels)

    def _labels(self, positions: Sequence[int]) -> dict[int, Any]:
        return {n: self._data.labels[n] for n in positions} if self._data.labels else {}

    def _job(self, placements: Sequence[Sequence[Choice]], positions: Sequence[int]) -> Compare:
        pieces = [
            {choice[0]: self._pieces[self._keys[choice]] for choice in each if choice in self._keys}
            for each in placements
        ]
        snapshot, samples = self._engine.prepared.snapshot, self._data.samples
        labels, keep = self._labels(positions), bool(self._data.metric)
        return Compare(snapshot, self._blocks, pieces, samples, positions, labels, keep)

    def _run(self, jobs: Mapping[str, Compare], work: Work) -> list[list[Tally]]:
        return intact(self._engine.scheduler.run(jobs, work, "simulating"), "simulating")
