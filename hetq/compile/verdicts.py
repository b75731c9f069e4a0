"""Reading a partitioner's tags as a verdict, with a reason, on each of the user's ops."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import fx

from hetq.backends import Backend, Log
from hetq.ir import ops
from hetq.ir.float_model import FloatModel
from hetq.ir.origin import origin_of, origins
from hetq.partition.answers import Rejection, Verdicts
from hetq.trees import leaves

_BOOKKEEPING = ops.QDQ | {"getitem", "choose_qparams", "choose_qparams_affine", "sym_size"}
_BOOKKEEPING |= {"executorch_call_delegate"}  # what an earlier partitioner of a user's script took


def base(node: fx.Node) -> str:
    return ops.family_of(node.target)


def read_verdicts(
    graph: fx.Graph,
    model: FloatModel,
    units: Sequence[str],
    backend: Backend,
    log: Log,
    preserved: Callable[[fx.Node], bool],
    repairs: Mapping[str, str],
) -> Verdicts:
    """`preserved` tells the nodes that the partitioner kept from being decomposed."""
    pieces: dict[str, list[fx.Node]] = defaultdict(list)
    for node, origin in origins(graph).items():
        if base(node) not in _BOOKKEEPING and _tensors(node) and origin in model.owners:
            unit = model.owners[origin or ""]
            if not _narrows_an_input(node) or _gives(model, unit) == torch.int32:
                pieces[unit].append(node)
    words: dict[tuple[str | None, str], str] = {}
    for node, text in log.rejections:
        if node.op == "call_function":
            words.setdefault((origin_of(node), base(node)), " ".join(text.split()))

    rejected, partly, needless = dict[str, Rejection](), {}, []
    for unit in units:
        left = [node for node in pieces[unit] if "delegation_tag" not in node.meta]
        if not pieces[unit]:
            if leader := next((source for source in model.reads[unit] if source in rejected), None):
                reason = f"it leaves no op of its own, and goes with {leader}"
                rejected[unit] = Rejection("rejected", reason, follows=True)
        elif left:
            worst = min(left, key=lambda node: (not preserved(node), _weight(node)))
            said = words.get((origin_of(worst), base(worst)))
            reason = repairs.get(unit) or _reason(worst, backend, said)
            if ops.family(model.operator(unit)) != base(worst) and len(pieces[unit]) > 1:
                reason = f"it decomposes into {_called(worst)} among others, and {reason}"
            taken = min((_weight(n) for n in pieces[unit] if n not in left), default=math.inf)
            if preserved(worst):
                rejected[unit] = Rejection("undecomposed", reason, said)
            elif taken < _weight(worst) or (backend.takes_float and taken == _weight(worst)):
                partly[unit] = Rejection("rejected", reason, said)
            else:
                rejected[unit] = Rejection("rejected", reason, said)
                if base(worst) in ops.HEAVY and _quantized(worst) and unit not in model.quantized:
                    needless.append(unit)
    return Verdicts(rejected, partly, tuple(needless))


def _narrows_an_input(node: fx.Node) -> bool:
    """A backend's own cast of 64-bit indices is a conversion at the boundary, as a quantize is."""
    if _called(node) != "cast" or node.all_input_nodes[0].op != "placeholder":
        return False
    return [t.dtype for t in _tensors(*node.all_input_nodes, node)] == [torch.int64, torch.int32]


def _gives(model: FloatModel, unit: str) -> torch.dtype | None:
    return getattr(model.steps[unit][-1].value, "dtype", None)


def _called(node: fx.Node) -> str:
    return "cast" if "to_dim_order" in base(node) else base(node).lstrip("_")


def _weight(node: fx.Node) -> int:
    """An op is where its main work is: 0 for a product, 1 for other arithmetic, 2 for a move."""
    return 0 if base(node) in ops.HEAVY else 2 if base(node) in ops.MOVES else 1


def _tensors(*nodes: fx.Node) -> list[torch.Tensor]:
    values = (leaf for node in nodes for leaf in leaves(node.meta.get("val")))
    return [value for value in values if isinstance(value, torch.Tensor)]


def _quantized(node: fx.Node) -> bool:
    sources = [n for n in node.all_input_nodes if n.op == "call_function"]
    return any(base(source) in ops.DEQUANTIZE for source in sources)


def _reason(node: fx.Node, backend: Backend, said: str | None) -> str:
    """The cause in plain words. Where the backend is silent or vague, the node itself tells."""
    op, who = _called(node), backend.title
    values = _tensors(node, *node.all_input_nodes)
    if backend.supports(node) is False:
        return f"{who} has no {op} operator"
    if said and (plain := backend.explain(said, op)):
        return plain
    vague = not said or ("dtype" in said and len(said) < 20)
    odd = sorted({str(value.dtype) for value in values} - {"torch.float32"})
    if odd and vague:
        return f"{who} cannot take {op} on {' and '.join(odd).replace('torch.', '')} tensors"
    floats = any(value.is_floating_point() for value in values)
    if (
        floats
        and not backend.takes_float
        and not _quantized(node)
        and (vague or "quant" in (said or ""))
    ):
        return f"{op} is left in float by {who}'s quantizer, and {who} runs only quantized ops"
    if said:
        return f"{who} turns down {op}: {said.rstrip('.')}"
    if (rank := max(value.dim() for value in values)) > 4:
        return f"{who} cannot take {op} on a tensor of rank {rank}"
    if any(isinstance(size, torch.SymInt) for value in values for size in value.shape):
        return f"{who} cannot take {op} with a dynamic shape"
    shapes = ", ".join("×".join(map(str, value.shape)) or "a scalar" for value in values[1:])
    kind = "quantized" if _quantized(node) else "float"
    return f"{who}'s partitioner has no pattern for a {kind} {op} here (on {shapes or 'no input'})"
