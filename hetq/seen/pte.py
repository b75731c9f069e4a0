"""A `.pte` file, read without torch and without touching its weights."""

import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from struct import unpack_from

from hetq.analysis.fitting import microcontroller
from hetq.analysis.needs import fitting_devices
from hetq.backends import registry, stock
from hetq.errors import InputError
from hetq.graph.folding import QDQ, fold_qdq
from hetq.graph.model import Graph
from hetq.link.manifest import library_of
from hetq.plan import Target
from hetq.results.needs import Holding, Memory, Needs, Port
from hetq.results.result import Delegate
from hetq.seen import findings
from hetq.seen.instructions import Instructions, tensor_of
from hetq.seen.placing import Placed, bare_plan
from hetq.seen.values import Method, Seen, usual
from hetq.upstream.formats.flatbuffer import Table, root

IDENTIFIER = b"ET12"


def read_pte(path: Path) -> Seen:
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    program, methods, constants = _Program(data, path.name), [], {}
    plans = program.saved.execution_plan
    for plan in plans:
        steps = Instructions(plan, cache(lambda index, plan=plan: program.opened(plan, index)))
        if steps.calls or plan.inputs:
            methods.append(program.method(plan, steps))
        else:
            given = [steps.literal(number) for number in plan.outputs]
            constants[plan.name] = given[0] if len(given) == 1 else given
    if not methods:
        raise InputError(f"{path.name} has no method that computes anything.")
    needs = methods[chosen := usual(methods)].result.needs
    if needs and len(methods) > 1:
        needs = replace(program.needs(plans), inputs=needs.inputs, outputs=needs.outputs)
    return Seen(path.name, "program", tuple(methods), chosen, constants, needs)


def with_origins(edge: Graph) -> tuple[Graph, Graph]:
    """For a program with no model: its ops, and itself with each q/dq node given to a neighbour."""
    origins = {name: name for name, node in edge.nodes.items() if node.kind not in QDQ}
    for node in edge.ops:
        if node.inputs and node.inputs[0] in origins:
            origins.setdefault(node.name, origins[node.inputs[0]])
    for node in reversed(edge.ops):
        for name in node.inputs if node.name in origins else ():
            origins.setdefault(name, origins[node.name])
    edge = Graph(
        node if node.origin == origins.get(name) else replace(node, origin=origins.get(name))
        for name, node in edge.nodes.items()
    )
    folded = fold_qdq(edge, lambda maker, reader: False).nodes.values()
    return Graph(
        replace(edge.nodes[n.name], inputs=n.inputs, weights=n.weights) for n in folded
    ), edge


class _Program:
    def __init__(self, data: memoryview, name: str) -> None:
        size, base = unpack_from("<QQ", data, 16) if data[8:12] == b"eh00" else (len(data), 0)
        _require(size, data, name)
        self.saved = root(data[:size], "schema/scalar_type.fbs", "schema/program.fbs")
        spans = [(base + each.offset, each.size) for each in self.saved.segments]
        _require(max((start + size for start, size in spans if size), default=0), data, name)
        self._nbytes = len(data)
        self._segments = [data[start : start + size] for start, size in spans]
        self._named = {each.key: each.segment_index for each in self.saved.named_data}
        self._sizes: dict[tuple[str, int], int] = {}

    def opened(self, plan: Table, index: int) -> tuple[str, stock.Unpacked | None]:
        delegate = plan.delegates[index]
        where = delegate.processed
        if where.location == "SEGMENT":
            data = self._segments[where.index]
        else:
            data = self.saved.backend_delegate_data[where.index].data
        known = stock.BY_ID.get(delegate.id)
        inside = known.unpack(data) if known else None
        held = (
            {self._named[key] for key in self._named.keys() & inside.named_data} if inside else ()
        )
        self._sizes[plan.name, index] = len(data) + sum(len(self._segments[n]) for n in held)
        return delegate.id, inside

    def method(self, plan: Table, steps: Instructions) -> Method:
        targets = _targets(plan.delegates)
        held = [
            Delegate(targets[index].backend, (), self._sizes[plan.name, index])
            for index in steps.delegates
        ]
        graph, edge = with_origins(steps.graph)
        now = Placed(graph, edge, held)
        ports = {
            f"{side}s": tuple(_ports(side, (steps.values[n] for n in getattr(plan, f"{side}s"))))
            for side in ("input", "output")
        }
        needs = replace(self.needs([plan]), **ports)  # type: ignore[arg-type]
        found = [*findings.of_program(now), *findings.left_on_portable(now)]
        result = now.result(
            bare_plan({each.backend: each for each in targets}),
            [*found, *findings.no_device(needs)],
        )
        result = replace(result, pte_bytes=self._nbytes, needs=needs)
        return Method(plan.name, graph, {"edge": edge}, result, steps.calls, steps.branches)

    def needs(self, plans: Sequence[Table]) -> Needs:
        """Without ports. No delegate's bytes say how much it will allocate."""
        kernels = defaultdict(list)
        names = {f"{op.name}.{op.overload}".rstrip(".") for p in plans for op in p.operators}
        for name in sorted(names):
            kernels[library_of(name)].append(name)
        delegates = [delegate for plan in plans for delegate in plan.delegates]
        targets = {target.backend: target for target in _targets(delegates)}
        adapters = {n: registry.adapter(t) for n, t in targets.items() if n in stock.BY_NAME}
        small = "cortex_m" in kernels or microcontroller(bare_plan(targets), adapters)
        needs = Needs(
            tuple(sorted({delegate.id for delegate in delegates})),
            {library: tuple(names) for library, names in sorted(kernels.items())},
            tuple(each for each in self._holdings(plans, bool(small)) if each.nbytes),
            tuple(targets),
            inputs=(),
            outputs=(),
            devices=(),
        )
        unknown = len(adapters) < len(targets)
        return needs if unknown else replace(needs, devices=fitting_devices(needs, adapters))

    def _holdings(self, plans: Sequence[Table], small: bool) -> Iterator[Holding]:
        working: Memory = "sram" if small else "dram"
        stored: Memory = "flash" if small else "dram"
        # The first buffer is reserved.
        yield Holding("arena", working, sum(sum(p.non_const_buffer_sizes[1:]) for p in plans))
        inline = [each.storage for each in self.saved.constant_buffer]
        inline += [each.data for each in self.saved.backend_delegate_data]
        weights = min(sum(map(len, [*self._segments, *inline])), self._nbytes)
        yield Holding("weights", stored, weights)
        yield Holding("code", stored, self._nbytes - weights)


def _require(size: int, data: memoryview, name: str) -> None:
    if size > len(data):
        raise InputError(
            f"{name} is cut short: it has {len(data):,} bytes, and needs at least {size:,}. "
            "Write or copy it again."
        )


def _targets(delegates: Iterable[Table]) -> list[Target]:
    @cache
    def target(backend_id: str, specs: tuple[tuple[str, bytes], ...]) -> Target:
        return stock.target_of(backend_id, dict(specs))

    return [
        target(each.id, tuple((spec.key, bytes(spec.value[:65536])) for spec in each.compile_specs))
        for each in delegates
    ]


def _ports(side: str, values: Iterable[Table]) -> Iterator[Port]:
    for position, value in enumerate(values):
        name = f"{side}_{position}"
        if value.kind != "Tensor":
            yield Port(name, value.kind.lower(), None)
            continue
        tensor, dynamic = tensor_of(name, value), value.shape_dynamism != "STATIC"
        yield Port(name, tensor.dtype, value.sizes, tuple(value.dim_order), tensor.nbytes, dynamic)
