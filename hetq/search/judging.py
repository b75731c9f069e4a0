"""The accuracy of a placement without lowering it: quantized blocks run in torch, among float."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from hetq.analysis.verify.tally import Evaluation, Tally, compared
from hetq.analysis.verify.text import scored
from hetq.calibrate.roles import roles
from hetq.calibrate.samples import Samples
from hetq.compile.engine import Engine
from hetq.compile.job import Lower
from hetq.compile.row_scales import as_it_runs
from hetq.ir import ops
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Program, Ref, Step, Weight
from hetq.ir.stored import StoredModel, float_values, packed
from hetq.ir.tensors import Contents
from hetq.jobs.blobs import Parcel
from hetq.jobs.job import Job, Work
from hetq.jobs.worker import checkpoint
from hetq.results.accuracy import Accuracy
from hetq.search.blocks import Units
from hetq.search.survey import Choice, Lowering
from hetq.trees import map_leaves

_SHARE = 6
"""Placements in one job. They share its run of the float model."""
_TOKENS = 128
"""Of each window of text."""


@dataclass(frozen=True)
class Piece:
    """A block's quantized regions, each with the model's tensors that it returns."""

    key: str
    programs: tuple[tuple[Program, tuple[str, ...]], ...] = field(repr=False)
    contents: tuple[Parcel, ...] = field(repr=False)


@dataclass(frozen=True)
class Quantize(Job):
    """The first half of lowering each of a block's regions."""

    cached = True
    regions: Sequence[Lower]

    @property
    def timeout(self) -> float:
        return sum(job.timeout for job in self.regions)

    def __call__(self) -> Piece:
        from hetq.compile.prepare import prepare_region
        from hetq.upstream.shortcuts import shortcuts

        stored, programs = self.regions[0].stored, []
        contents = stored.contents()
        for job in self.regions:
            source, backend = stored.model.region(job.region.units), job.region.adapter.create()
            with shortcuts(checkpoint):
                program, *_ = prepare_region(job, source, contents, backend)
            programs.append((as_it_runs(program, backend), source.returned))
        return Piece(self.key, tuple(programs), (packed(contents.added),))


class _Folding(Interpreter):
    """Dequantizes each weight once, however many samples it runs. The step `idle` is left out."""

    def __init__(self, contents: Contents, idle: str | None) -> None:
        super().__init__(contents)
        self._weights: dict[int, Any] = {}
        self._idle = idle

    def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if step.name == self._idle:
            return args[0]
        if step.reads or step.base not in ops.DEQUANTIZE:
            return super().call(step, args, kwargs)
        if id(step) not in self._weights:
            self._weights[id(step)] = super().call(step, args, kwargs)
        return self._weights[id(step)]


@dataclass(frozen=True)
class Compare(Job):
    """The model against itself with some blocks replaced, for each of `placements`."""

    cached = True
    stored: StoredModel
    blocks: Sequence[Units]
    placements: Sequence[Mapping[int, Piece]]
    samples: Samples
    positions: Sequence[int]
    labels: Mapping[int, Any]
    keep: bool

    def __call__(self) -> list[Tally]:
        model = self.stored.model
        pieces = (piece for placement in self.placements for piece in placement.values())
        contents = self.stored.with_added(
            part.unpack() for piece in pieces for part in piece.contents
        )
        floats = [model.region(units) for units in self.blocks]
        outputs = [output.name for output in model.outputs if isinstance(output, Ref)]
        names = sorted({*outputs, *(name for block in floats for name in block.inputs)})
        calls: list[Any] = [self.samples[position] for position in self.positions]
        tallies: list[list[Tally]] = [[] for _ in self.placements]
        # A language model's head is given every token, and not only the last.
        run = _Folding(contents, model.language.last if model.language else None).run
        jobs, texts = roles(model), [call[0][0, : _TOKENS + 1] for call in calls if model.language]
        if texts:
            whole = model.program.returning(map(Ref, names))
            exacts: Any = (run(whole, [text[None, :-1], torch.tensor([0])]) for text in texts)
        else:
            exacts = float_values(model, contents, names, calls)

        def returned(values: Mapping[str, Any]) -> list[Any]:
            held = map_leaves(model.outputs, Weight, lambda weight: contents[weight.key])
            return [values[out.name] if isinstance(out, Ref) else out for out in held]

        for turn, (position, exact) in enumerate(zip(self.positions, exacts, strict=True)):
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
                if texts:
                    logits = (each.flatten(0, -2) for each in (*wanted, *got))
                    tally = scored(position, next(logits), next(logits), texts[turn][1:].tolist())
                else:
                    tally = compared(position, jobs, wanted, got, label, self.keep)
                tallies[index].append(tally)
        return list(map(Tally.sum, tallies))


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
        self._pieces: dict[Choice, Piece] = {}
        due = {}
        for choice, lowering in choices.items():
            regions = lowering.regions(blocks[choice[0]])
            if all(region.adapter.scheme == "none" for region in regions):
                continue
            job = Quantize(list(map(engine.job, regions)))
            if lowering.units == blocks[choice[0]]:  # so it was quantized as it was lowered
                lowered = [part.lowered for part in lowering.parts]
                programs = tuple((one.quantized, one.gives) for one in lowered)
                self._pieces[choice] = Piece(job.key, programs, tuple(o.contents for o in lowered))
            else:
                due[choice] = job
        made = engine.jobs.run(list(due.values()), work, "quantizing")
        self._pieces |= dict(zip(due, made, strict=True))

    def each_alone(
        self, choices: Sequence[Choice], positions: Sequence[int]
    ) -> dict[Choice, Accuracy]:
        """With only that block quantized."""
        keys = [self._pieces[each].key if each in self._pieces else None for each in choices]
        distinct = dict(zip(keys, choices, strict=True))
        alone = [[choice] for choice in distinct.values()]
        jobs = [self._job(alone[n : n + _SHARE], positions) for n in range(0, len(alone), _SHARE)]
        tallies = chain.from_iterable(self._engine.jobs.run(jobs, self._work, "simulating"))
        found = dict(zip(distinct, map(self._accuracy, tallies), strict=True))
        return {choice: found[key] for choice, key in zip(choices, keys, strict=True)}

    def together(self, choices: Sequence[Choice], positions: Sequence[int]) -> Accuracy:
        halves = [positions] if self._engine.model.state else [positions[::2], positions[1::2]]
        jobs = [self._job([choices], half, bool(self._data.metric)) for half in halves if half]
        parts = self._engine.jobs.run(jobs, Work(self._work.current), "simulating")
        return self._accuracy(Tally.sum([part for [part] in parts]))

    def _accuracy(self, tally: Tally) -> Accuracy:
        return self._data.accuracy(self._engine.model, tally, "simulated")

    def _job(
        self, placements: Sequence[Sequence[Choice]], positions: Sequence[int], keep: bool = False
    ) -> Compare:
        pieces = [{c[0]: self._pieces[c] for c in each if c in self._pieces} for each in placements]
        data = self._data.samples, positions, self._data.labels_of(positions), keep
        return Compare(self._engine.stored, self._blocks, pieces, *data)
