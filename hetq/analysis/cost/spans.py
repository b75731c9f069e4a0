"""The spans of one lowered region, each with the best figure that is known on each clock."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hetq.compile.ports import integer_name
from hetq.ir import ops
from hetq.ir.describe import macs
from hetq.ir.float_model import FloatModel
from hetq.ir.program import DELEGATE, GETITEM, Program, Ref, Step, Weight
from hetq.partition.answers import Lowered
from hetq.partition.settle import Part
from hetq.plan import PORTABLE, Plan
from hetq.plan.schema import Speed
from hetq.results.costs import Figure, Span, SpanKind
from hetq.results.result import Load
from hetq.run.timing import Times

ON_THE_DEVICE = "measured on the device"
_FROM_PLAN = "estimated from the plan's figures"


def speed_of(plan: Plan, target: str, on_cpu: bool) -> Speed | None:
    own = plan.targets[target].speed if target in plan.targets else None
    return own or (plan.device.cpu if on_cpu else None)


def shown(model: FloatModel, tensor: str) -> str:
    """The name that a span gives a tensor of the model: that of the user's op which makes it."""
    step = model.program.by_name.get(tensor := tensor.removesuffix(integer_name("")))
    return (step and step.origin) or tensor


@dataclass(frozen=True)
class Pricing:
    """`host` and `traced` have the seconds of the part's steps, here and on the device."""

    model: FloatModel
    plan: Plan
    part: Part
    number: int
    host: Times
    traced: Times | None = None
    traced_by: str = ON_THE_DEVICE

    def spans(self, dropped: Collection[str] = ()) -> Iterator[Span]:
        """`dropped` are the steps that the linked program does not have."""
        lowered = self.part.answer.lowered
        assert lowered
        edge, ends = lowered.edge, self._ends(lowered)
        for step in edge.steps:
            if step.op == DELEGATE:
                # A delegate's time on the device has its transfers in it.
                moves = not self.part.region.adapter.kind.on_cpu and self.traced is None
                results = [user.name for user in edge.users[step.name]]
                yield from self._transfers(edge, step.reads if moves else (), ends)
                yield self._delegate(step, lowered.delegates[step.name])
                yield from self._transfers(edge, results if moves else (), ends)
            elif step.op != GETITEM and step.name not in dropped:
                yield self._portable(edge, step, ends.get(step.name))

    def _ends(self, lowered: Lowered) -> dict[str, str]:
        """The values that are, but for conversions, a tensor which enters or leaves the region."""
        edge = lowered.edge
        ends = {name: shown(self.model, name) for name in edge.inputs}
        for step in filter(_converts, edge.steps):
            if step.reads[0] in ends:
                ends[step.name] = ends[step.reads[0]]
        given = zip(edge.outputs, lowered.gives, strict=True)
        leaving = {
            out.name: shown(self.model, tensor) for out, tensor in given if isinstance(out, Ref)
        }
        for step in filter(_converts, reversed(edge.steps)):
            if step.name in leaving:
                leaving[step.reads[0]] = leaving[step.name]
        return ends | leaving

    def _delegate(self, step: Step, units: tuple[str, ...]) -> Span:
        body, estimate = step.args[0].body, step.args[0].estimate
        loads = _loads(body, body.steps, fused=True)
        target = self.part.target
        expected = None
        if not speed_of(self.plan, target, on_cpu=False):
            if estimate:
                expected = Figure(estimate.seconds, estimate.source)
            elif (seconds := self.part.region.adapter.create().cost(loads)) is not None:
                expected = Figure(seconds, f"estimated by {self.part.region.adapter.kind.title}")
        cpu = self.part.region.adapter.kind.on_cpu
        figures = self._figures(step, target, loads, cpu, expected)
        nbytes = sum(load.nbytes for load in loads)
        return Span("delegate", self.number, target, units, None, nbytes, *figures, estimate, cpu)

    def _portable(self, edge: Program, step: Step, end: str | None) -> Span:
        loads = _loads(edge, [step], fused=False)
        figures = self._figures(step, PORTABLE, loads, True, None)
        kind: SpanKind = "conversion" if _converts(step) else "portable"
        unit = self.model.owners.get(step.origin or "")
        nodes = (unit,) if unit and kind == "portable" else ()
        tensor = end if kind == "conversion" else None
        return Span(
            kind, self.number, PORTABLE, nodes, tensor, sum(load.nbytes for load in loads), *figures
        )

    def _transfers(
        self, edge: Program, names: Sequence[str], ends: Mapping[str, str]
    ) -> Iterator[Span]:
        link = self.plan.device.transfers
        for name in names:
            nbytes = edge.nbytes(edge.values[name])
            figure = Figure(link.seconds(nbytes), _FROM_PLAN) if link else None
            target = self.part.target
            yield Span("transfer", self.number, target, (), ends.get(name), nbytes, None, figure)

    def _figures(
        self, step: Step, target: str, loads: list[Load], cpu: bool, expected: Figure | None
    ) -> tuple[Figure | None, Figure | None]:
        seconds = self.host.get(step.name)
        host = None if seconds is None else Figure(seconds, "measured on this host")
        if self.traced is not None:
            return host, Figure(self.traced[step.name], self.traced_by)
        if any(load.op == "while_loop" for load in loads):
            return host, None  # the data decides how often its body runs
        if expected:
            return host, expected
        if speed := speed_of(self.plan, target, cpu):
            work = ((load.macs, load.nbytes) for load in loads)
            return host, Figure(speed.seconds(work), _FROM_PLAN)
        if cpu and host and (factor := self.plan.device.cpu_times_host):
            return host, Figure(factor * host.seconds, f"estimated as {factor:g} times this host")
        return host, None


def _converts(step: Step) -> bool:
    return bool(step.reads) and (step.base in ops.QDQ or step.base == "_to_dim_order_copy")


def _loads(program: Program, steps: Sequence[Step], fused: bool) -> list[Load]:
    """A `cond` counts as its heavier branch."""
    loads = []
    for step in steps:
        if step.op == DELEGATE:
            loads += _loads(body := step.args[0].body, body.steps, fused=True)
        elif bodies := [_loads(body, body.steps, fused) for body in step.find(Program)]:
            loads.append(Load(step.base, 0, 0))
            loads += max(bodies, key=lambda body: sum(op.macs + op.nbytes for op in body))
        elif not (fused and step.base in ops.QDQ):
            loads.append(_load(program, step, fused))
    return loads


def _load(program: Program, step: Step, fused: bool) -> Load:
    """In a delegate the q/dq steps around an op are `fused` with it, so it handles integers."""
    op = ops.family(step.base)
    if step.op == GETITEM or (op in ops.RESHAPES and (fused or op == "view")):
        return Load(op, 0, 0)

    def read(leaf: Ref | Weight) -> object:
        if isinstance(leaf, Weight):
            return leaf.spec
        maker = program.by_name.get(leaf.name)
        if fused and maker and maker.base in ops.DEQUANTIZE:
            leaf = maker.args[0]
        return leaf.spec if isinstance(leaf, Weight) else program.values[leaf.name]

    users = program.users[step.name]
    result = next((u for u in users if fused and u.base in ops.QUANTIZE), step).value
    given = [read(leaf) for kind in (Ref, Weight) for leaf in step.find(kind)]
    if op in ("embedding", "index_select", "slice", "select", "index"):
        given = [result]  # it reads only what it returns
    return Load(op, macs(program, step), program.nbytes([*given, result]))
