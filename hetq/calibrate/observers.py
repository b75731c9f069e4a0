"""Filling a prepared region's observers, from the stored statistics wherever they will do."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import reduce
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torchao.quantization import pt2e

from hetq.backends.blame import backends_turn
from hetq.calibrate.bodies import has_observed_bodies
from hetq.calibrate.statistics import BINS, Stats, fingerprint
from hetq.ir.interpret import EAGER
from hetq.ir.origin import origins
from hetq.ir.program import Program

_HUGE_TENSOR = 2**22
"""Elements. Only the scores of attention over long sequences tend to have more."""
_STATELESS = (
    pt2e.PlaceholderObserver,
    pt2e.FixedQParamsObserver,
    pt2e.DerivedObserverOrFakeQuantize,
)


class _Tap(fx.Interpreter):
    """Runs a prepared module, and shows `see` each tensor in place of its observer."""

    def __init__(
        self,
        prepared: fx.GraphModule,
        see: Callable[[fx.Node, Any, Any], Any],
        idle: Collection[fx.Node] = (),
    ) -> None:
        super().__init__(prepared)
        self._see = see
        self._idle = idle

    def run_node(self, node: fx.Node) -> Any:
        if node in self._idle:
            return None
        if eager := EAGER.get(f"higher_order.{getattr(node.target, '__name__', '')}"):
            return eager(*self.fetch_args_kwargs_from_env(node)[0])
        if node.op != "call_module":
            with backends_turn():  # whose quantizer may have rewritten the op
                return super().run_node(node)
        value = self.env[node.all_input_nodes[0]]
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel():
            self._see(node, self.fetch_attr(str(node.target)), value)
        return value


@torch.no_grad()
def calibrate(
    prepared: fx.GraphModule,
    region: Program,
    stats: Mapping[str, Stats],
    inputs: Callable[[], Iterator[list[Any]]],
) -> None:
    """`inputs` yields the region's float inputs for each sample.

    One run on the first sample shows which tensors the observers see. Only if one of them is new
    (the quantizer decomposed an op), or an observer is of an unknown kind, are all samples run.
    """
    held = (prepared.get_submodule(n.target) for n in prepared.graph.find_nodes(op="call_module"))
    if all(isinstance(each, _STATELESS) for each in held) and not has_observed_bodies(prepared):
        return
    varying = varying_nodes(prepared.graph)
    recognise = _recogniser(prepared.graph, region, stats)
    sources: dict[Any, list[Stats | torch.Tensor]] = defaultdict(list)
    replayed: set[Any] = set()

    def classify(node: fx.Node, observer: Any, value: torch.Tensor) -> None:
        if isinstance(observer, _STATELESS) or "calculate_qparams" in vars(observer):
            return
        if node not in varying:
            sources[observer].append(value)
        elif _loadable(observer) and (known := recognise(node, value)):
            sources[observer].append(known)
        else:
            replayed.add(observer)

    _Tap(prepared, classify).run(*next(inputs()))
    for observer, seen in sources.items():
        if observer in replayed:
            continue
        if any(isinstance(source, Stats) for source in seen):
            _load(observer, seen)
        else:
            with backends_turn():
                for constant in seen:
                    observer(constant)
    if replayed or has_observed_bodies(prepared):
        _replay(prepared, replayed, inputs())


def _replay(prepared: fx.GraphModule, observers: set[Any], samples: Iterator[list[Any]]) -> None:
    """Runs every sample through as much of the region as these observers need."""
    idle = set() if has_observed_bodies(prepared) else set(prepared.graph.nodes)
    for node in reversed(prepared.graph.nodes):
        watched = node.op == "call_module" and prepared.get_submodule(node.target) in observers
        if watched or node.op == "placeholder" or not idle.issuperset(node.users):
            idle.discard(node)

    def see(node: fx.Node, observer: Any, value: torch.Tensor) -> None:
        if observer in observers:
            with backends_turn():
                observer(_thinned(value) if _loadable(observer) else value)

    tap = _Tap(prepared, see, idle)
    for sample in samples:
        tap.run(*sample, enable_io_processing=False)


def _thinned(tensor: torch.Tensor) -> torch.Tensor:
    """A huge tensor's extremes, and evenly spread values enough to shape its histogram."""
    if (count := tensor.numel()) <= _HUGE_TENSOR:
        return tensor
    # A stride that divides no axis meets every row and column alike.
    stride = next(n for n in itertools.count(4 * count // _HUGE_TENSOR) if math.gcd(n, count) == 1)
    return torch.cat([tensor.flatten()[::stride], torch.stack(torch.aminmax(tensor))])


@torch.no_grad()
def calibrate_blindly(prepared: fx.GraphModule) -> None:
    """Gives every observer some range. Enough for a probe, as partitioners look at no scale."""
    for node in prepared.graph.find_nodes(op="call_module"):
        observer = prepared.get_submodule(node.target)
        source = node.all_input_nodes[0]
        if source.op == "get_attr":
            observer(attrgetter(str(source.target))(prepared))
        elif isinstance(value := source.meta.get("val"), torch.Tensor) and not _loadable(observer):
            observer(torch.rand([n if isinstance(n, int) else 2 for n in value.shape]))
        else:
            observer(torch.tensor([0.0, 1.0]))


def pin(observer: Any, scales: torch.Tensor, zero_points: torch.Tensor) -> None:
    """It answers with these, whatever it sees."""
    observer.calculate_qparams = lambda: (scales, zero_points)


def can_pin(observer: Any) -> bool:
    return _loadable(observer) and not observer.is_dynamic


def pin_range(observer: Any, values: torch.Tensor) -> None:
    """To the grid of its own kind that covers these values."""
    ends = {"quant_min": observer.quant_min, "quant_max": observer.quant_max}
    plain = pt2e.MinMaxObserver(observer.dtype, observer.qscheme, eps=float(observer.eps), **ends)
    plain(values)
    pin(observer, *plain.calculate_qparams())


def _loadable(observer: Any) -> bool:
    """Whether it gathers what the statistics hold, whatever qparams it makes of that."""
    gather = type(observer).forward
    if gather is pt2e.HistogramObserver.forward:
        return observer.bins == BINS
    return gather is pt2e.MinMaxObserver.forward


def _load(observer: Any, seen: list[Stats | torch.Tensor]) -> None:
    stats = reduce(Stats.merge, (s if isinstance(s, Stats) else Stats.of(s) for s in seen))
    observer.min_val.fill_(stats.low)
    observer.max_val.fill_(stats.high)
    if isinstance(observer, pt2e.HistogramObserver):
        observer.histogram.copy_(torch.from_numpy(stats.counts))


def varying_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those that depend on an input."""
    varying: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder" or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    return varying


def _recogniser(
    graph: fx.Graph, region: Program, stats: Mapping[str, Stats]
) -> Callable[[fx.Node, torch.Tensor], Stats | None]:
    """Finds the model's tensor that an observer sees.

    Names and origins alone would mislead, as quantizers fold ops into their producers. So they
    only propose: the value on the first sample must match as well.
    """
    marked = origins(graph)
    present = set(marked.values())
    by_origin = defaultdict(list)
    for step in region.steps:
        by_origin[step.origin].append(step)
    inputs = dict(zip(graph.find_nodes(op="placeholder"), region.inputs, strict=True))

    def candidates(source: fx.Node) -> Iterator[str]:
        if source in inputs:
            yield inputs[source]
            return
        origin = marked.get(source)
        users = [
            u for user in source.users for u in (user.users if user.op == "call_module" else [user])
        ]
        if any(marked.get(user) == origin for user in users) and len(by_origin[origin]) == 1:
            return  # inside a decomposed op
        chain = list(by_origin[origin])
        for step in chain:  # grows by the ops that were folded into it
            chain += [user for user in region.users[step.name] if user.origin not in present]
        yield from (step.name for step in reversed(chain))

    def recognise(observer: fx.Node, value: torch.Tensor) -> Stats | None:
        source = observer.all_input_nodes[0]
        while source.op == "call_module":
            source = source.all_input_nodes[0]
        seen = fingerprint(value)
        tolerance = 1e-4 * max(abs(seen[1]), abs(seen[2]))
        for name in candidates(source):
            known = stats[name].first if name in stats else None
            if known and all(
                math.isclose(a, b, rel_tol=1e-3, abs_tol=tolerance)
                for a, b in zip(known, seen, strict=True)
            ):
                return stats[name]
        return None

    return recognise
