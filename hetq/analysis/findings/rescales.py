"""Rescales inside a delegate that lose precision."""

from collections import defaultdict
from collections.abc import Iterator

from hetq.analysis import fixes
from hetq.analysis.placed import PlacedModel
from hetq.results.result import Finding, Rescale
from hetq.results.wording import naming

_LOPSIDED = 32
"""With scales this far apart, the finer operand of an 8-bit sum keeps three bits."""


def lossy(now: PlacedModel) -> Iterator[Finding]:
    for delegate in now.delegates:
        by_node: dict[str, list[Rescale]] = defaultdict(list)
        for rescale in delegate.rescales:
            by_node[rescale.node].append(rescale)
        for node, rescales in by_node.items():
            if node in now.requested and (loss := _loss(now, node, rescales)):
                yield Finding(
                    "warning",
                    "lossy-rescale",
                    (node,),
                    f"{naming(now.graph, [node])} loses precision on {delegate.target}: {loss}.",
                    fixes=(
                        *fixes.widen(now, [node], delegate.target),
                        *fixes.keep_in_float(now, [node]),
                    ),
                )


def _loss(now: PlacedModel, node: str, rescales: list[Rescale]) -> str | None:
    operands = [r.scales[0] for r in rescales if r.kind == "widen"]
    if now.graph.nodes[node].op.split(".")[1].rstrip("_") in ("add", "sub") and len(operands) == 2:
        ratio = max(operands) / min(operands)
        if ratio > _LOPSIDED * (256 if rescales[0].input_dtype == "int16" else 1):
            return f"its operands' scales are {ratio:,.0f} times apart, which rounds one away"
    for rescale in rescales:
        for scale, multiplier, shift in zip(
            rescale.scales, rescale.multipliers, rescale.shifts, strict=True
        ):
            if abs(multiplier / 2**shift - scale) > 0.01 * scale:
                return f"a rescale by {scale:.3g} is too small for a fixed-point multiplier"
    return None
