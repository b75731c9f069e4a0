"""Finding the op that broke a stage."""

import ctypes
import signal
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from hetq.ir import ops
from hetq.ir.origin import origins
from hetq.ir.program import Step
from hetq.partition.bisect import Units, narrow
from hetq.upstream.watching.graphs import running_node
from hetq.watching import forks
from hetq.watching.failures import Frames, causes, frames_of
from hetq.watching.flow import Flow

_CRASHES = "SIGABRT", "SIGSEGV", "SIGFPE", "SIGILL", "SIGBUS"


def culprit_in(flow: Flow, frames: Frames) -> Units:
    """The op of the node that the innermost frame with one was working on."""
    for frame, line in frames:
        if frame.f_code.co_name == "<module>" or frame.f_globals.get("__package__") == __package__:
            continue
        for node in (running_node(frame, line), *frame.f_locals.values()):
            if isinstance(node, fx.Node) and node.op == "call_function":
                with flow.tracing():
                    if op := flow.origin(node) or origins(node.graph).get(node):
                        return (op,)
    return ()


def without_kernels(flow: Flow) -> Units:
    """The ops outside the delegates that the emitter has no out variant for."""

    def lacks(step: Step) -> bool:
        try:
            getattr(ops.resolve(step.op), "to_out_variant", str)()
        except RuntimeError:
            return step.base not in ("sym_size", "_local_scalar_dense")
        return False

    steps = flow.edge.program.steps if flow.edge else ()
    return tuple(dict.fromkeys(step.origin for step in steps if step.origin and lacks(step)))


def lowered_again(flow: Flow, turn: int, kept: Collection[str] | None) -> ExportedProgram:
    """That turn's program, with only these of the ops that its partitioner takes delegated."""
    from executorch.exir.backend.backend_api import to_backend
    from executorch.exir.backend.partitioner import Partitioner

    partitioner, edge = flow.turns[turn]

    class Only(Partitioner):
        def partition(self, program: ExportedProgram) -> Any:
            result = partitioner.partition(program)
            if kept is not None:
                _untag(flow, result.tagged_exported_program.graph, kept)
            return result

    return to_backend(edge, Only())


def takes(flow: Flow, partitioner: Any, edge: ExportedProgram) -> list[str]:
    """The ops in their order. It tags `edge` itself, so this is for a copy of the process."""
    with flow.tracing():
        found = origins(partitioner.partition(edge).tagged_exported_program.graph)
    taken = (node for node in found if "delegation_tag" in node.meta)
    own = (found[node] for node in taken if ops.family_of(node.target) not in ops.QDQ)
    return list(dict.fromkeys(filter(None, own)))


def narrowed(ops: Sequence[str], shows: Callable[[Units], bool]) -> Units:
    return narrow(tuple(ops), lambda runs: [shows(run) for run in runs])


def replay(flow: Flow) -> Units:
    """For a partitioner that failed: fails it again, and on fewer and fewer ops if need be."""

    def outcome(kept: Units | None) -> tuple[str | None, Units]:
        def trial(answer: Callable[[Any], None]) -> tuple[str | None, Units]:
            _on_crash(lambda: answer(("crash", culprit_in(flow, traceback.walk_stack(None)))))
            try:
                lowered_again(flow, -1, kept)
            except BaseException as error:
                return type(causes(error)[0]).__name__, culprit_in(flow, frames_of(error))
            return None, ()

        return forks.attempt(trial) or ("death", ())

    how, culprits = outcome(None)
    if culprits or not how or outcome(())[0] == how:
        return culprits
    taken = forks.attempt(lambda _: takes(flow, *flow.turns[-1]))
    return narrowed(taken, lambda run: outcome(run)[0] == how) if taken else ()


_handlers: list[Any] = []


def _on_crash(tell: Callable[[], None]) -> None:
    """Python's own handlers run later, and after an abort there is no later."""
    _handlers.append(handler := ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: tell()))
    for name in _CRASHES:
        ctypes.CDLL(None).signal(int(getattr(signal, name)), handler)


def _untag(flow: Flow, graph: fx.Graph, kept: Collection[str]) -> None:
    """An op keeps the weights and the q/dq nodes that serve it."""
    with flow.tracing():
        made = origins(graph)
    converts = {node: ops.family_of(node.target) for node in made}
    staying = {node for node, op in made.items() if op in kept and converts[node] not in ops.QDQ}
    for node in made:
        if converts[node] in ops.QUANTIZE and staying.intersection(node.all_input_nodes):
            staying.add(node)
    for node in reversed(graph.nodes):
        feeds = node not in made or converts[node] in ops.DEQUANTIZE
        if node not in staying and feeds and node.users and staying.issuperset(node.users):
            staying.add(node)
        elif node not in staying:
            node.meta.pop("delegation_tag", None)
