"""Each stage of the stock flow: what is noted before it and after it.

A stage is a generator that yields once, for the call itself. An exception of hetq's own in one is
noted, and never reaches the script.
"""

import os
import threading
import time
import traceback
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from hetq.backends import Log
from hetq.backends.blame import described
from hetq.graph.folding import QDQ
from hetq.graph.model import Stage as View
from hetq.results.wording import count
from hetq.seen.notes import NOTES, Failure, Journal, Notes, Trail, Turn
from hetq.seen.values import Phase
from hetq.upstream.torch_names import pytree
from hetq.upstream.watching.graphs import calls_intercepted, partitioning_intercepted
from hetq.upstream.watching.intercepting import without_own_frames
from hetq.watching import afterwards, forks, parties
from hetq.watching.blame import culprit_in, without_kernels
from hetq.watching.failures import failure_of, frames_of, users_line
from hetq.watching.flow import Flow

Stage = Generator[None, Any, None]
_MOST_SAMPLES, _MOST_SAMPLE_BYTES = 1024, 512 << 20


class Recorder:
    def __init__(self, folder: Path, start: float, keep: bool, outlives_abort: bool) -> None:
        self._folder, self._start, self._keep = folder, start, keep
        self._outlives_abort = outlives_abort
        self._journal, self._notes = Journal(folder / NOTES), Notes()
        self._flows: list[Flow] = []
        self._process, self._busy = os.getpid(), threading.RLock()
        self._within: str | None = None
        self._began = 0.0
        self._raised: BaseException | None = None
        self._calibrating = ExitStack()

    def handle(self, stage: str, original: Any, args: Any, kwargs: Any) -> Any:
        """A stage inside another is a backend's own business, but for those of lowering."""
        nested = self._within and (self._within, stage) != ("to_edge", "to_backend")
        if nested or not self._busy.acquire(blocking=False):
            return original(*args, **kwargs)
        outer, self._within = self._within, stage
        steps: Stage | None = None
        try:
            with self._own_turn():
                given = signature(original).bind(*args, **kwargs).arguments
                steps = getattr(self, f"_{stage}")(original.__name__, *given.values())
                next(steps)
            try:
                made = original(*args, **kwargs)
            except BaseException as error:
                with self._own_turn():
                    self._fail(error)
                raise
            with self._own_turn(), suppress(StopIteration):
                steps and steps.send(made)
            return made
        finally:
            with self._own_turn():
                if steps:
                    steps.close()
            self._within = outer
            self._busy.release()

    def finish(self, error: BaseException | None) -> None:
        """`error` is what ended the script."""
        with self._own_turn():
            self._calibrating.close()
            failure = self._notes.failure
            if failure and not error:
                self._note(failure=replace(failure, fatal=False))
            elif error and not (failure and self._led_to(error)):
                self._note(failure=self._blamed(failure_of(error), error))
            forks.fork(self._folder, partial(self._afterwards, self._notes.failure))
        self._journal.close()

    # The stages. Each takes its function's name, and its arguments in order.

    def _export(self, name: str, *_: Any) -> Stage:
        self._begin(name, ())
        made = yield
        if (number := self._known(made.graph)) is None:
            number = self._add(Flow.of(made))
            self._end(count(len(self._flows[number].graph.ops), "op"), "aten", [number])
        else:
            self._end("", "quantized" if self._notes.trails[number].quantized else "aten", [number])

    def _prepare(self, name: str, model: fx.GraphModule, *_: Any) -> Stage:
        number = self._number(model)
        if (trail := self._notes.trails[number]).quantizers or trail.edge:
            number = self._add(replace(self._flows[number].again(), samples=[]))
        flow = self._flows[number]
        self._begin(name, [number])
        with parties.annotators() as annotated:
            prepared = yield
        quantizers = parties.by_op(flow, annotated)
        observers = tuple(parties.shared_observers(flow, prepared))
        self._change(number, quantizers=quantizers, observers=observers)
        self._end(f"{count(len(quantizers), 'op')} annotated", "aten")
        self._calibrating.enter_context(calls_intercepted(partial(self._call, prepared, flow)))

    def _call(
        self, prepared: Any, flow: Flow, original: Any, own: Any, module: Any, /, *a: Any, **k: Any
    ) -> Any:
        if module is prepared and not self._within and os.getpid() == self._process:
            with self._own_turn():
                values = pytree.tree_leaves((a, k))
                size = sum(getattr(value, "nbytes", 0) for value in values)
                if len(flow.samples) < min(_MOST_SAMPLES, _MOST_SAMPLE_BYTES / (size or 1)):
                    copies = (v.detach().clone() if torch.is_tensor(v) else v for v in values)
                    flow.samples.append(tuple(copies))
        return original(own, module, *a, **k)

    def _convert(self, name: str, model: fx.GraphModule, *_: Any) -> Stage:
        flow = self._flows[number := self._number(model)]
        self._begin(name, [number])
        self._change(number, quantized=flow.described((yield)))
        self._end(count(len(flow.samples), "sample"), "quantized")

    def _to_edge(self, name: str, programs: Any, *_: Any) -> Stage:
        numbers = {}
        for method, program in (programs if isinstance(programs, dict) else {"": programs}).items():
            first = self._number(program)
            trail, flow = self._notes.trails[first], self._flows[first]
            shown = flow.described(program)
            new = Trail(trail.graph, method or trail.name)
            if any(node.kind in QDQ for node in shown.ops):
                new = replace(new, quantizers=trail.quantizers, observers=trail.observers)
                new = replace(new, quantized=shown)
            # A script may lower one export in several ways, and each is a trail of its own.
            used = flow.aten or (trail.quantized and not new.quantized)
            numbers[new.name] = number = self._add(flow.again()) if used else first
            self._flows[number].aten = program
            self._change(number, **vars(new))
        stage = self._begin("to_edge", list(numbers.values()))
        manager = yield
        if stage == len(self._notes.stages) - 1:
            self._lowered(manager, lowered=True)
            self._end("", "edge")

    def _to_backend(self, _: str, manager: Any, partitioner: Any) -> Stage:
        numbers = self._lowered(manager, lowered=False)
        if self._notes.stages and self._notes.stages[-1][0].seconds is None and not self._raised:
            self._end("", "edge")
        own = partitioner if isinstance(partitioner, dict) else dict.fromkeys(numbers, partitioner)
        waiting = [(numbers[method], each) for method, each in own.items()]
        for method, each in own.items():
            number, aim = numbers[method], parties.aim_of(each)
            self._flows[number].turns.append((each, manager.exported_program(method)))
            turns = *self._notes.trails[number].turns, Turn(parties.party_of(each), aim.backend)
            self._change(number, turns=turns)
            self._aim(number, aim)
        if not waiting:
            yield
            return
        stage = self._begin(type(waiting[0][1]).__name__, [number for number, _ in waiting])
        flow, before = self._flows[waiting[0][0]], self._delegated(numbers)
        for number, _each in waiting:
            self._flows[number].log = log = flow.log

        def partition(original: Any, each: Any, program: ExportedProgram) -> Any:
            log.rejections.clear()
            result = original(each, program)
            if waiting and each is waiting[0][1]:
                with self._own_turn():
                    self._judge(*waiting.pop(0), result, log)
            return result

        with ExitStack() as stack:
            if self._outlives_abort:
                died = partial(self._afterwards, Failure("", stage, None))
                stack.enter_context(forks.standing_by(self._folder, died))
            stack.enter_context(partitioning_intercepted(partition))
            stack.enter_context(flow.tracing())
            with self._own_turn():
                stack.enter_context(parties.listening(log))
            made = yield
        self._lowered(made, lowered=True)
        self._end(f"takes {count(self._delegated(numbers) - before, 'op')}", "edge")

    def _delegated(self, numbers: Mapping[str, int]) -> int:
        trails = (self._notes.trails[number] for number in numbers.values())
        return sum(len(each.nodes) for trail in trails for each in trail.placed().delegates)

    def _judge(self, number: int, partitioner: Any, result: Any, log: Log) -> None:
        flow, graph = self._flows[number], result.tagged_exported_program.graph
        aim = parties.aim_of(partitioner, result.partition_tags)
        turn = parties.turn_of(flow, partitioner, graph, aim, log)
        self._change(number, turns=(*self._notes.trails[number].turns[:-1], turn))
        self._aim(number, aim)

    def _emit(self, name: str, manager: Any, *_: Any) -> Stage:
        numbers = self._lowered(manager, lowered=True).values()
        self._begin(name, list(numbers))
        emitted = yield
        for number in numbers:
            self._flows[number].emitted = emitted
        self._end("", "edge")

    # The notes

    def _known(self, graph: fx.Graph) -> int | None:
        """The latest trail that the graph may be on."""
        numbers = reversed(range(len(self._flows)))
        return next((number for number in numbers if self._flows[number].led_to(graph)), None)

    def _number(self, made: ExportedProgram | fx.GraphModule) -> int:
        number = self._known(made.graph)
        return self._add(Flow.of(made)) if number is None else number

    def _add(self, flow: Flow) -> int:
        self._flows.append(flow)
        self._note(trails=(*self._notes.trails, Trail(flow.graph)))
        return len(self._flows) - 1

    def _lowered(self, manager: Any, lowered: bool) -> dict[str, int]:
        """Notes each method's Edge program, and gives its trail."""
        numbers = {}
        for method in sorted(manager.methods):
            edge = manager.exported_program(method)
            flow = self._flows[number := self._trail_of(method, edge)]
            news = {} if flow.edge and flow.edge.original is edge else flow.lowering(edge)
            self._change(number, name=method, lowered=lowered, **news)
            numbers[method] = number
        return numbers

    def _trail_of(self, method: str, edge: ExportedProgram) -> int:
        """A program that a partitioner has been given before begins a branch."""
        known = reversed(list(enumerate(zip(self._flows, self._notes.trails, strict=True))))
        own = [(n, flow, trail) for n, (flow, trail) in known if trail.name == method and flow.aten]
        for number, flow, trail in own:
            if flow.edge and flow.edge.original is edge:
                return number
            for turn in (n for n, (_, given) in enumerate(flow.turns) if given is edge):
                branch = self._add(replace(flow, turns=flow.turns[:turn], edge=None, emitted=None))
                self._change(branch, **vars(replace(trail, turns=trail.turns[:turn])))
                return branch
        fitting = [number for number, flow, _ in own if flow.led_to(edge.graph)]
        return fitting[0] if fitting else self._number(edge)

    def _aim(self, number: int, target: Any) -> None:
        trail = self._notes.trails[number]
        known = {**trail.targets, target.backend: target}
        self._change(number, targets={turn.target: known[turn.target] for turn in trail.turns})

    def _change(self, number: int, /, **changes: Any) -> None:
        trails = list(self._notes.trails)
        trails[number] = replace(trails[number], **changes)
        self._note(trails=tuple(trails))

    def _note(self, **changes: Any) -> None:
        self._notes = replace(self._notes, **changes)
        self._journal.write(self._notes)

    def _begin(self, name: str, trails: Sequence[int]) -> int:
        if self._within != "export" and self._within != "prepare":
            self._calibrating.close()
        phase = Phase(name, users_line(traceback.walk_stack(None)))
        self._note(stages=(*self._notes.stages, (phase, tuple(trails))))
        self._began, self._raised = time.monotonic(), None
        return len(self._notes.stages) - 1

    def _end(self, outcome: str, view: View, trails: Sequence[int] | None = None) -> None:
        *earlier, (phase, own) = self._notes.stages
        phase = replace(phase, seconds=time.monotonic() - self._began, outcome=outcome, view=view)
        self._note(stages=(*earlier, (phase, own if trails is None else tuple(trails))))

    def _fail(self, error: BaseException) -> None:
        if error is not self._raised:
            self._raised, stage = error, len(self._notes.stages) - 1
            without_own_frames(error)
            self._note(failure=self._blamed(failure_of(error, stage), error))

    def _led_to(self, error: BaseException | None) -> bool:
        """Whether the stage's exception is this one, or was being handled when this was raised."""
        return error is not None and (error is self._raised or self._led_to(error.__context__))

    def _blamed(self, failure: Failure, error: BaseException) -> Failure:
        stages = self._notes.stages
        own = stages[failure.stage][1] if failure.stage is not None else range(len(self._flows))
        for number in reversed(own):
            flow = self._flows[number]
            nodes = culprit_in(flow, frames_of(error))
            if nodes or (self._within == "emit" and (nodes := without_kernels(flow))):
                return replace(failure, trail=number, nodes=nodes)
        return failure

    def _afterwards(self, failure: Failure | None) -> None:
        seconds = time.monotonic() - self._start
        afterwards.write(self._folder, self._flows, self._notes, failure, seconds, self._keep)

    @contextmanager
    def _own_turn(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with suppress(OSError):  # a full disk must not stop the script either
                self._note(faults=(*self._notes.faults, described(error)))
