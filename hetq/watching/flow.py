"""One exported program on its way through a script: its live objects, and its graphs as hetq's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from hetq.backends import DelegateCode, Log, stock
from hetq.compile.row_scales import as_it_runs
from hetq.graph.model import Graph
from hetq.ir.capture import Capture
from hetq.ir.describe import describe
from hetq.ir.inlining import inlined
from hetq.ir.origin import TRACER
from hetq.ir.program import DELEGATE, Compiled, Program, Spec, Weight
from hetq.ir.stored import Sample
from hetq.ir.tensors import Contents
from hetq.plan import Target
from hetq.results.result import Delegate
from hetq.upstream.pt2.subclasses import with_plain_weights
from hetq.upstream.watching.graphs import ancestors


class Borrowed(Contents):
    """Refers to each tensor where it is, without hashing or copying it."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[str, Any] = {}
        """Each delegate's own, by its key."""

    def add(self, tensor: torch.Tensor, name: str, parameter: bool = False) -> Weight:
        self.added[key := str(id(tensor))] = tensor
        return Weight(key, name, Spec(tensor.dtype, tuple(tensor.shape)), parameter)


def program_of(made: ExportedProgram | fx.GraphModule, capture: Capture) -> Program:
    """With the outputs that a caller gets."""
    if not isinstance(made, ExportedProgram):
        return capture.module(made)
    program = capture.exported(made)
    pairs = zip(program.outputs, made.graph_signature.output_specs, strict=True)
    returned = (output for output, spec in pairs if spec.kind == OutputKind.USER_OUTPUT)
    return replace(program, outputs=tuple(returned))


def target_of(delegate: Any) -> Target:
    """Of a `DelegationSpec`, or of anything else with an id and compile specs."""
    specs = {spec.key: bytes(spec.value) for spec in delegate.compile_specs}
    return stock.target_of(delegate.backend_id, specs)


@dataclass(frozen=True)
class Captured:
    """A program as it was. Emitting changes the original in place."""

    original: Any
    program: Program
    contents: Borrowed

    @cached_property
    def calls(self) -> dict[str, Compiled]:
        return {step.name: step.args[0] for step in self.program.steps if step.op == DELEGATE}

    @cached_property
    def targets(self) -> dict[str, Target]:
        return {call: target_of(self.contents[code.key]) for call, code in self.calls.items()}


@dataclass(eq=False)
class Flow:
    source: ExportedProgram | fx.GraphModule
    root: fx.Graph
    """The graph whose names the user sees. It is held, so that no other gets its id."""
    program: Program
    graph: Graph
    samples: list[Sample] = field(default_factory=list)
    aten: ExportedProgram | None = None
    """What was given to `to_edge`."""
    turns: list[tuple[Any, ExportedProgram]] = field(default_factory=list)
    """Each partitioner, with the program that it was given."""
    edge: Captured | None = None
    emitted: Any = None
    log: Log = field(default_factory=Log)

    @staticmethod
    def of(source: ExportedProgram | fx.GraphModule) -> "Flow":
        plain = with_plain_weights(source) if isinstance(source, ExportedProgram) else source
        program = program_of(plain, Capture(Borrowed(), original=True))
        return Flow(source, source.graph, program, describe(program))

    def again(self) -> "Flow":
        """For another way that the script takes from the same export."""
        return Flow(self.source, self.root, self.program, self.graph, self.samples)

    def origin(self, node: fx.Node) -> str | None:
        """The user's op that the node is a part of."""
        names = (name for graph, name in ancestors(node) if graph == id(self.root))
        return next((name for name in names if name in self.program.by_name), None)

    def led_to(self, graph: fx.Graph) -> bool:
        return any(self.origin(node) for node in graph.nodes if node.op == "call_function")

    @contextmanager
    def tracing(self) -> Iterator[None]:
        token = TRACER.set(self.origin)
        try:
            yield
        finally:
            TRACER.reset(token)

    def capture(self, made: ExportedProgram | fx.GraphModule) -> Captured:
        contents = Borrowed()
        with self.tracing():
            program = program_of(made, Capture(contents, foreign=partial(self.compiled, contents)))
        if len(names := list(self.program.inputs)) == len(program.inputs):
            program = program.with_inputs(names)
        return Captured(made, program, contents)

    def compiled(self, contents: Borrowed, module: Any) -> Any:
        """The first argument of a delegate's call."""
        if not hasattr(module, "processed_bytes"):
            return module
        data, named, log = bytes(module.processed_bytes), module.named_data_store_output, self.log
        parts = module.compile_specs, named, module.scratch_specs, log.runnable.get(data)
        contents.added[key := str(id(module))] = DelegateCode(module.backend_id, data, *parts)
        contents.modules[key] = module
        with self.tracing():
            body = Capture(contents).exported(module.original_module)
        if known := stock.BY_ID.get(module.backend_id):
            body = as_it_runs(body, known.backend())
        size = len(data) + sum(map(len, named.buffers if named else ()))
        rescales = (each for each in log.rescales.get(data, ()) if each.node in self.graph.nodes)
        return Compiled(key, body, size, tuple(rescales), log.estimates.get(data))

    def described(self, made: ExportedProgram | fx.GraphModule) -> Graph:
        return describe(self.capture(made).program, self.graph)

    def lowering(self, edge: ExportedProgram) -> dict[str, Any]:
        """The fields of a `Trail` that an Edge program decides."""
        self.edge = now = self.capture(edge)
        flat, held_by = inlined(now.program)
        indices = {name: index for index, name in enumerate(now.calls)}
        delegates = {name: indices[call.name] for name, call in held_by.items()}
        return {
            "edge": describe(flat, self.graph, delegates),
            "delegates": tuple(
                Delegate(now.targets[name].backend, (), code.nbytes, code.rescales)
                for name, code in now.calls.items()
            ),
            "estimates": tuple(code.estimate for code in now.calls.values() if code.estimate),
        }
