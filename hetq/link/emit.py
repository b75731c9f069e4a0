"""An Edge program to the bytes of a `.pte`. This runs in a worker."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.verification.verifier import EXIREdgeDialectVerifier
from torch import fx
from torch.export import ExportedProgram

import hetq.upstream.runtime  # noqa: F401  (the emitter needs the quantized kernels' out variants)
from hetq.backends import DelegateCode
from hetq.ir import ops
from hetq.ir.float_model import FORWARD, FloatModel
from hetq.ir.inlining import inlined, kernels_of
from hetq.ir.materialize import Materializer
from hetq.ir.program import DELEGATE, Compiled, Program, Ref, Step
from hetq.ir.tensors import Contents
from hetq.link.attention import fused
from hetq.upstream.private_names import load_trees, unverified

_CONFIG = unverified()
_WEIGHTS = "weights"


class _Outputs:
    """Stands in for a delegate's original program, which the emitter runs only to learn shapes."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self.graph = fx.Graph()
        self.graph.output((None,) * len(make()))

    def module(self) -> Callable[..., Any]:
        return lambda *inputs: self._make()

    def hold(self, handles: Sequence[int]) -> None:
        """The emitter also collects the debug handles of a delegate's ops."""
        with self.graph.inserting_before(self.graph.output_node()):
            for handle in handles:
                self.graph.call_function(int).meta["debug_handle"] = handle


def edge_verifiers() -> list[Any]:
    return [EXIREdgeDialectVerifier(_CONFIG, class_only=True)]


def emit(edge: Program, contents: Contents, method: str = FORWARD) -> bytes:
    alone = FloatModel(edge, {}, ())
    named = alone if method == FORWARD else replace(alone, methods={method: alone})
    return executorch_program(edge, contents, named).buffer


def executorch_program(
    edge: Program,
    contents: Contents,
    model: FloatModel | None = None,
    handles: Mapping[str, Sequence[int]] = {},
    external: bool = False,
) -> ExecutorchProgramManager:
    """`edge` has the signature of `model`, if there is one, and so its methods and state.

    `handles` has debug handles by step: one for an op, and those of its ops for a delegate.
    Each kernel of a run gets one of the handles of the call that stands for the run.
    With `external`, the weights are left for `weights_file`.
    """
    model = model or FloatModel(edge, {}, ())
    made = {
        name: _method(model.part(edge, name), contents, own, handles, external)
        for name, own in model.each.items()
    }
    config = ExecutorchBackendConfig(external_constants=external and (lambda node: _WEIGHTS))
    if model.methods and model.remembers:
        config.memory_planning_pass = MemoryPlanningPass(share_mutable_buffers=True)
    with ExitStack() as stack:
        for materializer, _ in made.values():
            stack.enter_context(materializer.for_every_size())
        programs = {name: exported for name, (_, exported) in made.items()}
        manager = EdgeProgramManager(programs, dict(model.constants) or None, _CONFIG)
        emitted = manager.to_executorch(config)
    for materializer, _ in made.values():
        materializer.check_sizes()
    return emitted


def weights_file(emitted: ExecutorchProgramManager) -> bytes | None:
    """The `.ptd`, if any weight is external."""
    with tempfile.TemporaryDirectory() as folder:
        emitted.write_tensor_data_to_file(folder)
        return next((file.read_bytes() for file in Path(folder).iterdir()), None)


def _method(
    edge: Program,
    contents: Contents,
    model: FloatModel,
    handles: Mapping[str, Sequence[int]],
    external: bool,
) -> tuple[Materializer, ExportedProgram]:
    edge, held_by = inlined(edge, kernels_of)

    def delegate(compiled: Compiled, outputs: Callable[[], Any]) -> LoweredBackendModule:
        code: DelegateCode = contents[compiled.key]
        named = code.named_data
        if external and named:
            named = replace(named, pte_data={}, external_data={_WEIGHTS: named.pte_data})
        return LoweredBackendModule(
            _Outputs(outputs),
            code.backend_id,
            code.processed,
            list(code.compile_specs),
            named,
            list(code.scratch_specs),
        )

    edge, caches, blank = fused(edge, contents)
    state = {**caches, **model.state}
    # What a kernel or another method writes to is state only if it is declared to be written.
    kept = [name for name in state if name not in model.writes]
    edge = replace(edge, outputs=(*map(Ref, kept), *edge.outputs))
    materializer = Materializer(edge, contents, delegate)
    trees = model.trees and load_trees(model.trees)
    exported = materializer.exported(state, [*kept, *model.writes], trees, edge_verifiers())
    for node in exported.graph.find_nodes(op="placeholder"):
        if node.name in state.keys() - blank:
            # Otherwise a mutable buffer starts as whatever the runtime's memory holds.
            node.meta["et_init_buffer"] = True
    calls = (node for node in exported.graph.nodes if node.op == "call_function")
    for node, step in zip(calls, edge.steps, strict=True) if handles else ():
        if step.op == DELEGATE:
            module = getattr(exported.graph_module, node.all_input_nodes[0].name)
            module.original_module.hold(handles.get(step.name, ()))
        elif step.name in handles:
            node.meta["debug_handle"] = handles[step.name][0]
        elif (call := held_by.get(step.name)) and handles.get(call.name):
            node.meta["debug_handle"] = _handle_of(step, call.args[0].body, handles[call.name])
    return materializer, exported


def _handle_of(kernel: Step, body: Program, handles: Sequence[int]) -> int:
    """That of the op which the kernel was made from, if each of the body's ops has its own."""
    kin = [
        pair for pair in zip(body.steps, handles, strict=False) if pair[0].origin == kernel.origin
    ]
    alike = (handle for op, handle in kin if (op.base in ops.QDQ) == (kernel.base in ops.QDQ))
    return next(alike, handles[0])
