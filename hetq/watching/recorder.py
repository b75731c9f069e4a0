"""Each stage of the stock flow: what is noted before it and after it.

A stage is a generator that yields once, for the call itself.
"""

import os
import threading
import time
from collections.abc import Generator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from hetq.backends import Log
from hetq.graph.folding import QDQ
from hetq.results.wording import count
from hetq.seen.notes import Failure, Trail, Turn
from hetq.upstream.torch_names import pytree
from hetq.upstream.watching.graphs import calls_intercepted, partitioning_intercepted
from hetq.watching import afterwards, forks, parties
from hetq.watching.blame import culprit_in, without_kernels
from hetq.watching.failures import failure_of, frames_of
from hetq.watching.flow import Flow
from hetq.watching.logbook import Logbook

Stage = Generator[None, Any, None]
_MOST_SAMPLES, _MOST_SAMPLE_BYTES = 1024, 512 << 20


class Recorder:
    def __init__(self, folder: Path, start: float, keep: bool, outlives_abort: bool) -> None:
        self._folder, self._start, self._keep = folder, start, keep
        self._outlives_abort = outlives_abort
        self._book = Logbook(folder)
        self._process, self._busy = os.getpid(), threading.RLock()
        self._within: str | None = None
        self._raised: BaseException | None = None
        self._calibrating = ExitStack()
        self._lowering = False
        """Whether the stage to_edge is under way. Its function may go on to partition."""

    def handle(self, stage: str, original: Any, args: Any, kwargs: Any) -> Any:
        """A stage inside another is a backend's own business, but for those of lowering."""
        nested = self._within and (self._within, stage) != ("to_edge", "to_backend")
        if nested or not self._busy.acquire(blocking=False):
            return original(*args, **kwargs)
        outer, self._within = self._within, stage
        steps: Stage | None = None
        if stage not in ("export", "prepare"):
            self._calibrating.close()
        try:
            with self._book.own_turn():
                given = signature(original).bind(*args, **kwargs).arguments
                steps = getattr(self, f"_{stage}")(original.__name__, *given.values())
                next(steps)
            try:
                made = original(*args, **kwargs)
            except BaseException as error:
                with self._book.own_turn():
                    self._fail(error)
                raise
            with self._book.own_turn(), suppress(StopIteration):
                steps and steps.send(made)
            return made
        finally:
            with self._book.own_turn():
                if steps:
                    steps.close()
            self._within = outer
            self._busy.release()

    def finish(self, error: BaseException | None) -> None:
        """`error` is what ended the script."""
        with self._book.own_turn():
            self._calibrating.close()
            failure = self._book.notes.failure
            if failure and not error:
                self._book.note(failure=replace(failure, fatal=False))
            elif error and not (failure and self._led_to(error)):
                self._book.note(failure=self._blamed(failure_of(error), error))
            # What was interrupted may have hung, and would hang again.
            nameless = (failure := self._book.notes.failure) is not None and not failure.nodes
            replay = nameless and not isinstance(self._raised, KeyboardInterrupt)
            forks.fork(self._folder, partial(self._afterwards, replay))
        self._book.close()

    # The stages. Each takes its function's name, and its arguments in order.

    def _export(self, name: str, *_: Any) -> Stage:
        self._book.begin(name, ())
        made = yield
        if (number := self._book.known(made.graph)) is None:
            number = self._book.add(Flow.of(made))
            self._book.end(count(len(self._book.flows[number].graph.ops), "op"), "aten", [number])
        else:
            self._book.end(
                "", "quantized" if self._book.notes.trails[number].quantized else "aten", [number]
            )

    def _prepare(self, name: str, model: fx.GraphModule, *_: Any) -> Stage:
        number = self._book.number(model)
        if (trail := self._book.notes.trails[number]).quantizers or trail.edge:
            number = self._book.add(replace(self._book.flows[number].again(), samples=[]))
        flow = self._book.flows[number]
        self._book.begin(name, [number])
        with parties.annotators() as annotated:
            prepared = yield
        quantizers = parties.by_op(flow, annotated)
        observers = tuple(parties.shared_observers(flow, prepared))
        self._book.change(number, quantizers=quantizers, observers=observers)
        self._book.end(f"{count(len(quantizers), 'op')} annotated", "aten")
        self._calibrating.enter_context(calls_intercepted(partial(self._call, prepared, flow)))

    def _call(
        self, prepared: Any, flow: Flow, original: Any, own: Any, module: Any, /, *a: Any, **k: Any
    ) -> Any:
        if module is prepared and not self._within and os.getpid() == self._process:
            with self._book.own_turn():
                values = pytree.tree_leaves((a, k))
                size = sum(getattr(value, "nbytes", 0) for value in values)
                if len(flow.samples) < min(_MOST_SAMPLES, _MOST_SAMPLE_BYTES / (size or 1)):
                    copies = (v.detach().clone() if torch.is_tensor(v) else v for v in values)
                    flow.samples.append(tuple(copies))
        return original(own, module, *a, **k)

    def _convert(self, name: str, model: fx.GraphModule, *_: Any) -> Stage:
        flow = self._book.flows[number := self._book.number(model)]
        self._book.begin(name, [number])
        self._book.change(number, quantized=flow.described((yield)))
        self._book.end(count(len(flow.samples), "sample"), "quantized")

    def _to_edge(self, name: str, programs: Any, *_: Any) -> Stage:
        numbers = {}
        for method, program in (programs if isinstance(programs, dict) else {"": programs}).items():
            first = self._book.number(program)
            trail, flow = self._book.notes.trails[first], self._book.flows[first]
            shown = flow.described(program)
            new = Trail(trail.graph, method or trail.name)
            if any(node.kind in QDQ for node in shown.ops):
                new = replace(new, quantizers=trail.quantizers, observers=trail.observers)
                new = replace(new, quantized=shown)
            # A script may lower one export in several ways, and each is a trail of its own.
            used = flow.aten or (trail.quantized and not new.quantized)
            numbers[new.name] = number = self._book.add(flow.again()) if used else first
            self._book.flows[number].aten = program
            self._book.change(number, **vars(new))
        stage = self._book.begin("to_edge", list(numbers.values()))
        self._lowering = True
        try:
            manager = yield
        finally:
            self._lowering = False
        if stage == len(self._book.notes.stages) - 1:
            self._book.lowered(manager, lowered=True)
            self._book.end("", "edge")

    def _to_backend(self, _: str, manager: Any, partitioner: Any) -> Stage:
        numbers = self._book.lowered(manager, lowered=False)
        if self._lowering:
            self._lowering = False
            self._book.end("", "edge")
        own = partitioner if isinstance(partitioner, dict) else dict.fromkeys(numbers, partitioner)
        waiting = [(numbers[method], each) for method, each in own.items()]
        for method, each in own.items():
            number, aim = numbers[method], parties.aim_of(each)
            self._book.flows[number].turns.append((each, manager.exported_program(method)))
            turns = (
                *self._book.notes.trails[number].turns,
                Turn(parties.party_of(each), aim.backend),
            )
            self._book.change(number, turns=turns)
            self._book.aim(number, aim)
        if not waiting:
            yield
            return
        self._book.begin(type(waiting[0][1]).__name__, [number for number, _ in waiting])
        flow, before = self._book.flows[waiting[0][0]], self._book.delegated(numbers)
        log = flow.log
        for number, _each in waiting:
            self._book.flows[number].log = log

        def partition(original: Any, each: Any, program: ExportedProgram) -> Any:
            log.rejections.clear()
            result = original(each, program)
            if waiting and each is waiting[0][1]:
                with self._book.own_turn():
                    self._judge(*waiting.pop(0), result, log)
            return result

        with ExitStack() as stack:
            if self._outlives_abort:
                stack.enter_context(forks.standing_by(self._folder, self._afterwards))
            stack.enter_context(partitioning_intercepted(partition))
            stack.enter_context(flow.tracing())
            with self._book.own_turn():
                stack.enter_context(parties.listening(log))
            made = yield
        self._book.lowered(made, lowered=True)
        self._book.end(f"takes {count(self._book.delegated(numbers) - before, 'op')}", "edge")

    def _judge(self, number: int, partitioner: Any, result: Any, log: Log) -> None:
        flow, graph = self._book.flows[number], result.tagged_exported_program.graph
        aim = parties.aim_of(partitioner, result.partition_tags)
        turn = parties.turn_of(flow, partitioner, graph, aim, log)
        self._book.change(number, turns=(*self._book.notes.trails[number].turns[:-1], turn))
        self._book.aim(number, aim)

    def _emit(self, name: str, manager: Any, *_: Any) -> Stage:
        numbers = self._book.lowered(manager, lowered=True).values()
        self._book.begin(name, list(numbers))
        emitted = yield
        for number in numbers:
            self._book.flows[number].emitted = emitted
        self._book.end("", "edge")

    def _fail(self, error: BaseException) -> None:
        if error is not self._raised:  # it may pass through two stages
            self._raised, stage = error, len(self._book.notes.stages) - 1
            self._book.note(failure=self._blamed(failure_of(error, stage), error))

    def _led_to(self, error: BaseException | None) -> bool:
        """Whether the stage's exception is this one, or was being handled when this was raised."""
        return error is not None and (error is self._raised or self._led_to(error.__context__))

    def _blamed(self, failure: Failure, error: BaseException) -> Failure:
        stages = self._book.notes.stages
        own = (
            stages[failure.stage][1] if failure.stage is not None else range(len(self._book.flows))
        )
        for number in reversed(own):
            flow = self._book.flows[number]
            nodes = culprit_in(flow, frames_of(error))
            if nodes or (self._within == "emit" and (nodes := without_kernels(flow))):
                return replace(failure, trail=number, nodes=nodes)
        return failure

    def _afterwards(self, replay: bool) -> None:
        seconds = time.monotonic() - self._start
        afterwards.write(
            self._folder, self._book.flows, self._book.notes, replay, seconds, self._keep
        )
