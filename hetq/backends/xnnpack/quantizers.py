"""The schemes that XNNPACK runs but its PT2E quantizer does not offer."""

from operator import attrgetter

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer
from torch import fx
from torchao.quantization.pt2e.quantizer import Quantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from hetq.backends.editing import insert_constant, insert_op
from hetq.backends.op_lists import op_name
from hetq.ir import ops

_DEQUANTIZE = torch.ops.torchao.dequantize_affine.default
_CAST = ops.resolve("aten._to_copy.default")
_SAFE_IN_HALF = (
    ops.CLAMPS
    | ops.RESHAPES
    | {*("add", "permute", "transpose", "max_pool2d", "avg_pool2d", "sigmoid", "hardswish", "gelu")}
)


class GroupedWeights(XNNPACKQuantizer):
    """Gives linear layers 4-bit weights, with a scale for each group of inputs.

    A layer whose inputs do not divide into groups keeps the weights of the global configuration.
    """

    def __init__(self, group_size: int) -> None:
        super().__init__()
        self._size = group_size

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        model = super().transform_for_annotation(model)
        for node in model.graph.find_nodes(
            op="call_function", target=torch.ops.aten.linear.default
        ):
            held = node.args[1]
            if held.op != "get_attr" or held.meta["val"].shape[-1] % self._size:
                continue
            weight = attrgetter(held.target)(model).detach()
            groups = weight.unflatten(1, (-1, self._size))
            # XNNPACK keeps these scales in bfloat16, so round them before they are used.
            scale = (
                (torch.linalg.vector_norm(groups, torch.inf, -1) / 7.5)
                .clamp(min=2**-24)
                .bfloat16()
                .float()
            )
            codes = (groups / scale[..., None]).round_().clamp_(-8, 7).flatten(1).to(torch.int8)
            parts = {"codes": codes, "scale": scale, "zero": torch.zeros_like(scale).to(torch.int8)}
            first, *grid = (insert_constant(model, node, *part) for part in parts.items())
            block = [1, self._size]
            node.update_arg(1, insert_op(node, _DEQUANTIZE, first, block, *grid, torch.int8, -8, 7))
        model.graph.eliminate_dead_code()
        model.recompile()
        return model

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        super().annotate(model)
        for weight in model.graph.find_nodes(op="call_function", target=_DEQUANTIZE):
            for user in weight.users:
                if annotation := user.meta.get(Q_ANNOTATION_KEY):
                    annotation.input_qspec_map.pop(weight, None)
        return model


class HalfPrecision(Quantizer):
    """Runs convolutions and linear layers in float16, and the tame ops that follow them.

    Norms, softmax and whatever reads a mask stay in float32, as they overflow.
    """

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        halves: set[fx.Node] = set()
        casts: dict[fx.Node, fx.Node] = {}

        def cast(source: fx.Node, user: fx.Node, dtype: torch.dtype) -> fx.Node:
            if source.op == "get_attr":
                weight = attrgetter(str(source.target))(model).detach().to(dtype)
                return insert_constant(model, user, source.name, weight)
            if source not in casts:
                casts[source] = insert_op(user, _CAST, source, dtype=dtype)
            return casts[source]

        for node in list(model.graph.nodes):
            sources = node.all_input_nodes
            singles = [s for s in sources if _is_single(s)]
            weighted = op_name(node) in ops.CONVOLUTIONS | {"linear"} and all(
                source.op == "get_attr" for source in sources[1:]
            )
            follows = op_name(node) in _SAFE_IN_HALF and sources and not singles
            if _is_single(node) and (weighted or (follows and halves.intersection(sources))):
                for source in singles:
                    node.replace_input_with(source, cast(source, node, torch.float16))
                node.meta["val"] = node.meta["val"].to(torch.float16)
                halves.add(node)
            else:
                for source in (source for source in sources if source in halves):
                    node.replace_input_with(source, cast(source, node, torch.float32))
        model.graph.eliminate_dead_code()
        model.recompile()
        return model

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """There are no annotations to check."""


def _is_single(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float32
