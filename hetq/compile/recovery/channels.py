"""Turning down the few channels that would set a whole tensor's 8-bit scale.

    linear(observer(x), W)        ->  linear(observer(x / s), W * s)
    f(observer(linear(x, W, b)))  ->  f(observer(linear(x, W / s, b / s)) * s)

Both are exact in float, and apply where a layer meets float ops. A channel that the samples left
quiet is never turned up, so it keeps the range of the common ones.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from hetq.backends.editing import insert_constant, insert_op
from hetq.calibrate.guards.ranges import residual_stream
from hetq.calibrate.observers import can_pin, pin_range
from hetq.calibrate.statistics import Stats
from hetq.ir import ops
from hetq.ir.origin import origins
from hetq.ir.program import Program, Weight, is_float, layer_weight

WHAT = "its loudest channels are turned down while they are integers"
CLIPPED = "its range leaves out what the GELU after it turns to zero"
SUMS = "it stays in float, so that the residual stream is not rounded again in each layer"
INPUT_DIVISORS = "hetq_input_divisors"
"""In a layer's `meta`: what the input of each column of its weight has been divided by."""
_COMMON = 0.9
"""The share of the channels that stay as they are."""
_STRENGTH = 0.75
"""At 1 the loud channels would come down all the way, and leave no room for unseen data."""
_WORTH_IT = 1.5
"""How many times finer the grid must get, to pay for a pass over the tensor."""
_MUL = torch.ops.aten.mul.Tensor


def float_sums(model: Program, region: Program) -> list[str]:
    """The light ops of the residual stream. Between float norms, integers gain them nothing."""
    stream = residual_stream(model)
    steps = (step for step in region.steps if step.name in stream and is_float(step.value))
    light = (s for s in steps if ops.family(s.base) in ops.MOVES | ops.JOINS | {"add", "mul"})
    return [step.origin or "" for step in light]


class Equalizer:
    """For a prepared region whose observers are still empty."""

    def __init__(
        self, prepared: fx.GraphModule, model: Program, region: Program, stats: Mapping[str, Stats]
    ) -> None:
        self._module, self._stats = prepared, stats
        # The model's own ends, and the user's integer interface with them, stay as they are.
        self._ends = {*model.inputs, *model.returned}
        marked = origins(prepared.graph)
        present = set(marked.values())
        # A layer that a norm or a factor was folded into no longer has the values that were seen.
        folded = [s for s in region.steps if s.origin not in present and s.base not in ops.RESHAPES]
        changed = {n for s in folded for n in (*s.reads, *(u.name for u in region.users[s.name]))}
        # A weight that several ops read is stored once only while it stays as it is.
        readers = Counter(weight.key for step in model.steps for weight in step.find(Weight))
        # In a plain CNN the passes over its large tensors would cost more than they gain.
        convolutions = any(step.base in ops.NORMS for step in model.steps)
        steps = {
            step.origin: step
            for step in region.steps
            if (own := layer_weight(step)) and readers[own.key] == 1 and step.name not in changed
            if convolutions or step.base == "linear"
        }
        self._layers = {
            node: steps[origin]
            for node, origin in marked.items()
            if origin in steps and ops.family_of(node.target) == steps[origin].base
            if self._has_row_scales(node)
        }
        self._uses = Counter(map(self._held, prepared.graph.find_nodes(op="call_module")))

    @torch.no_grad()
    def run(self) -> Iterator[tuple[str, str]]:
        """Yields what was done, and to which op."""
        for observer in dict.fromkeys(layer.args[0] for layer in self._layers):
            yield from self._before(observer)
        for layer in self._layers:
            yield from self._after(layer)
        self._module.recompile()

    def _before(self, observer: Any) -> Iterator[tuple[str, str]]:
        steps = [self._layers.get(layer) for layer in observer.users]
        if not all(step and step.arguments.get("groups", 1) == 1 for step in steps):
            return
        first = next(iter(observer.users))
        ends = self._channels(observer, self._layers[first].args[0].name)
        if ends is None or not _is_float(observer.args[0]) or (loud := _loudness(ends)) is None:
            return
        observer.update_arg(0, self._times(observer.args[0], 1 / loud, first, observer))
        pin_range(self._held(observer), ends / loud)
        for layer in observer.users:
            weight = self._tensor(layer.args[1])
            weight.mul_(_along(loud, weight.dim() - 2))
            layer.meta[INPUT_DIVISORS] = loud.repeat_interleave(weight[0, 0].numel())
            yield WHAT, self._layers[layer].origin or ""

    def _after(self, layer: fx.Node) -> Iterator[tuple[str, str]]:
        step, observer = self._layers[layer], next(iter(layer.users))
        if len(layer.users) > 1 or (ends := self._channels(observer, step.name)) is None:
            return
        readers = list(observer.users)
        gelu = all(reader.target == torch.ops.aten.gelu.default for reader in readers)
        if gelu and ends.min() < ops.GELU_IS_ZERO:
            pin_range(self._held(observer), ends := ends.clamp(min=ops.GELU_IS_ZERO))
            yield CLIPPED, step.origin or ""
        if not all(map(_is_float, readers)) or (loud := _loudness(ends)) is None:
            return
        pin_range(self._held(observer), ends / loud)
        for tensor in map(self._tensor, filter(None, layer.args[1:3])):
            tensor.div_(_along(loud, tensor.dim() - 1))
        observer.meta["val"] = layer.meta["val"]
        restored = self._times(observer, loud, layer, observer.next)
        for reader in readers:
            reader.replace_input_with(observer, restored)
        yield WHAT, step.origin or ""

    def _channels(self, observer: Any, tensor: str) -> Tensor | None:
        """The ends of each channel, if the observer's grid is this tensor's alone."""
        seen = self._stats.get(tensor)
        if not seen or seen.channels is None or seen.unbounded or tensor in self._ends:
            return None
        own = observer.op == "call_module" and self._uses[self._held(observer)] == 1
        return torch.from_numpy(seen.channels) if own and can_pin(self._held(observer)) else None

    def _times(self, source: Any, factors: Tensor, layer: fx.Node, before: fx.Node) -> fx.Node:
        factors = _along(factors, self._tensor(layer.args[1]).dim() - 2)
        held = insert_constant(self._module, layer, f"for_{source.name}", factors)
        product = insert_op(layer, _MUL, source, held)
        before.prepend(product)
        product.prepend(held)
        return product

    def _has_row_scales(self, layer: Any) -> bool:
        weight = layer.args[1]
        constant = all(self._tensor(held) is not None for held in filter(None, layer.args[1:3]))
        observer = self._held(weight) if constant and weight.op == "call_module" else None
        return getattr(observer, "ch_axis", None) == 0 and "channel" in str(observer.qscheme)  # type: ignore[union-attr]

    def _tensor(self, node: Any) -> Any:
        source = node.args[0] if node.op == "call_module" else node
        return self._held(source) if source.op == "get_attr" else None

    def _held(self, node: Any) -> Any:
        return attrgetter(node.target)(self._module)


def _is_float(node: Any) -> bool:
    """Whether it gives and takes floats, as the region's ends do."""
    if node.op != "call_function":
        return node.op in ("placeholder", "output")
    specs = node.meta.get(Q_ANNOTATION_KEY)
    return not specs or not (specs.output_qspec or any(specs.input_qspec_map.values()))


def _loudness(ends: Tensor) -> Tensor | None:
    """What to divide each channel by. None if that would gain little."""
    reach = ends.abs().amax(0)
    if not (common := reach.quantile(_COMMON)) > 0:
        return None
    loud = (reach / common).clamp(min=1) ** _STRENGTH
    before, after = (
        each.max().clamp(min=0) - each.min().clamp(max=0) for each in (ends, ends / loud)
    )
    return loud if before > _WORTH_IT * after else None


def _along(factors: Tensor, later_axes: int) -> Tensor:
    return factors.view(-1, *[1] * later_axes)
