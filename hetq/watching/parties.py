"""What each quantizer annotated, which observers they share, and what each partitioner took."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import fx

from hetq.backends import Backend, Log, registry, stock
from hetq.compile.verdicts import read_verdicts
from hetq.ir.float_model import FloatModel
from hetq.plan import Target
from hetq.seen.notes import Party, Refusal, Sharing, Turn
from hetq.upstream.watching.graphs import annotating_intercepted, specs_of
from hetq.watching.flow import Flow, target_of


def party_of(instance: object) -> Party:
    """One that hetq does not know belongs to the package that defines it."""
    kind = type(instance)
    own = kind.__module__.rpartition(".")[0] or kind.__module__
    return Party(kind.__name__, stock.sdk_of(kind) or own)


@contextmanager
def annotators() -> Iterator[Mapping[fx.Node, Party]]:
    """Of nested quantizers, a node's is the outermost of a backend, or else the innermost."""
    found: dict[fx.Node, Party] = {}
    inside = False

    def annotate(original: Callable[..., Any], quantizer: Any, model: Any, *more: Any) -> Any:
        nonlocal inside
        if inside or not isinstance(model, fx.GraphModule):
            return original(quantizer, model, *more)
        # Arm's quantizer annotates on trial first, and takes that back.
        for node in [node for node in found if not any(specs_of(node))]:
            del found[node]
        inside = stock.sdk_of(type(quantizer)) is not None
        try:
            return original(quantizer, model, *more)
        finally:
            inside, party = False, party_of(quantizer)
            for node in model.graph.nodes:
                if node.op == "call_function" and any(specs_of(node)):
                    found.setdefault(node, party)

    with annotating_intercepted(annotate):
        yield found


def by_op(flow: Flow, annotated: Mapping[fx.Node, Party]) -> dict[str, Party]:
    return {op: party for node, party in annotated.items() if (op := flow.origin(node))}


def shared_observers(flow: Flow, prepared: fx.GraphModule) -> Iterator[Sharing]:
    calls = defaultdict(list)
    for node in prepared.graph.nodes:
        if node.op == "call_module" and len(node.all_input_nodes) == 1:
            calls[prepared.get_submodule(node.target)].append(node)
    for observer, nodes in calls.items():
        tensors, quantized = list[str](), list[fx.Node]()
        for node in nodes:
            maker = node.all_input_nodes[0]
            quantized += [maker] if specs_of(maker)[1] else []
            while maker.op == "call_module" and maker.all_input_nodes:
                maker = maker.all_input_nodes[0]
            tensors.append(flow.origin(maker) or maker.name)
            quantized += [user for user in node.users if maker in specs_of(user)[0]]
        if len(ops := tuple(dict.fromkeys(filter(None, map(flow.origin, quantized))))) > 1:
            yield Sharing(type(observer).__name__, tuple(dict.fromkeys(tensors)), ops)


@contextmanager
def listening(log: Log) -> Iterator[None]:
    """To each backend whose partitioner is imported, since the user's own may wrap it."""
    loaded = [name for name in list(sys.modules) if name.endswith("partitioner")]
    with ExitStack() as stack:
        for sdk, known in {each.sdk: each for each in stock.BY_ID.values()}.items():
            if any(name.startswith(sdk) for name in loaded):
                stack.enter_context(known.logging_to(log))
        yield


def aim_of(partitioner: Any, tags: Mapping[str, Any] = {}) -> Target:
    """The backend that it partitions for. One that takes nothing need not have said."""
    spec = next(iter(tags.values()), getattr(partitioner, "delegation_spec", None))
    return target_of(spec) if spec else Target(backend=type(partitioner).__name__)


def turn_of(flow: Flow, partitioner: Any, tagged: fx.Graph, target: Target, log: Log) -> Turn:
    known = stock.BY_NAME.get(target.backend)
    backend = known.backend() if known else _stranger(target.backend)
    log.rejections += getattr(partitioner, "rejections", ())
    model = FloatModel(flow.program, {}, ())
    with flow.tracing():
        verdicts = read_verdicts(tagged, model, list(model.reads), backend, log, _never, {})
    refusals = {
        op: Refusal(why.reason, why.detail)
        for op, why in {**verdicts.rejected, **verdicts.partly}.items()
        if not why.follows
    }
    return Turn(party_of(partitioner), target.backend, refusals)


def _never(node: fx.Node) -> bool:
    return False


def _stranger(title: str) -> Backend:
    """Stands for a backend of which only the name is known."""
    kind = registry.kind_of(registry.PORTABLE_TARGET.backend)
    return type(title, (kind,), {"title": title})(kind.Options(), "none")
