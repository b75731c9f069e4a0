"""Work whose outcome is known beforehand."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, get_type_hints

import numpy as np
import torch
from executorch.backends.xnnpack._passes import ConvertToSDPAPass, ConvertToUpsampleBilinear2d
from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer_utils
from executorch.exir._serialize import _dataclass
from executorch.exir.program import _program
from executorch.exir.tracer import _default_decomposition_table
from torch import fx
from torch._export import utils as export_utils
from torch._export.passes import replace_view_ops_with_view_copy_ops_pass as view_ops
from torch.fx.passes.infra.pass_base import PassResult
from torchao.quantization.pt2e import HistogramObserver, qat_utils
from torchao.quantization.pt2e.constant_fold import ConstantFolder

from hetq.upstream.patching import wrapped

TRACED: list[Any] = [
    (ConvertToUpsampleBilinear2d, "aten.upsample_bilinear2d.vec", bilinear_2d, "get_graphs_dict"),
    (ConvertToSDPAPass, "aten.eq.Scalar", sdpa, "get_graphs"),
]


def _conv_bn(
    original: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    """It traces sixteen patterns, none of which can match without a batch norm in training."""
    norms = module.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default)
    return original(module, *args, **kwargs) if any(node.args[5] for node in norms) else []


def _qat_folding(
    original: Callable[..., Any], module: fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    """Any batch norm makes it trace dozens of patterns, each of which has a square root."""
    roots = module.graph.find_nodes(op="call_function", target=torch.ops.aten.sqrt.default)
    return original(module, *args, **kwargs) if roots else module


@lru_cache(maxsize=1)
def _decompositions(modules_imported: int) -> dict[Any, Any]:
    """Only an import can register another operator."""
    return _default_decomposition_table().materialize()


def _clip_range(original: Callable[..., Any], observer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Upstream's search, in which two binary searches stand for its walks over tensor elements."""
    total = observer.histogram.sum().item()
    below = observer.histogram.cumsum(0).numpy()
    low_share, high_share, first, last, best = 0.0, 1.0, 0, observer.bins - 1, float("inf")
    while low_share < high_share:
        wanted = np.float32((low_share + 1e-5) * total), np.float32((high_share - 1e-5) * total)
        left = min(max(int(below.searchsorted(wanted[0], "left")), first), last)
        right = max(min(int(below.searchsorted(wanted[1], "right")) - 1, last), first)
        if left - first > last - right:
            low_share, trial = low_share + 1e-5, (left, last)
        else:
            high_share, trial = high_share - 1e-5, (first, right)
        if trial != (first, last):
            if (error := observer._compute_quantization_error(*trial)) > best:
                break
            best, (first, last) = error, trial
        else:
            # Nothing changes until the upper share has come down to the last bin's.
            next_change = float(below[last]) / total + 3e-5
            while high_share > max(next_change, low_share + 3e-5):
                high_share -= 1e-5
    width = (observer.max_val - observer.min_val) / observer.bins
    return observer.min_val + width * first, observer.min_val + width * (last + 1)


def _views_to_copies(
    original: Callable[..., Any], owner: Any, module: fx.GraphModule
) -> PassResult:
    """Swaps the operators without a retrace. The passes that follow it retrace anyway."""
    for graph in (inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)):
        for node in graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload):
                copying = view_ops._NON_FUNCTIONAL_OPS_TO_FUNCTIONAL_OPS.get(node.target)
                node.target = (
                    copying or view_ops.get_view_copy_of_view_op(node.target._schema) or node.target
                )
    return PassResult(module, True)


@lru_cache(maxsize=1)
def _materialized(original: Callable[[], None], modules_imported: int) -> None:
    """It lists all composite operators again for each namespace, in every trace."""
    original()


_type_hints = lru_cache(maxsize=None)(get_type_hints)


def _unless_kept(original: Callable[..., Any], folder: Any, node: fx.Node) -> Any:
    """It dequantizes each weight, and only then finds that this step is not to be folded."""
    return folder.unknown_value if folder.is_impure(node) else original(folder, node)


def _only_with(op: str, patterns: Any, name: str) -> Callable[..., Any]:
    """For a pass that traces its patterns on first use. Each of them has `op`."""

    def call(original: Callable[..., Any], owner: Any, module: fx.GraphModule) -> Any:
        if any(getattr(node.target, "__name__", None) == op for node in module.graph.nodes):
            return original(owner, module)
        with wrapped(patterns, name, lambda _: {}):
            return original(owner, module)

    return call


def _nothing(original: Callable[..., Any], *arguments: Any) -> None:
    return None


def patches() -> Iterator[AbstractContextManager[None]]:
    yield wrapped(xnnpack_quantizer_utils, "_do_annotate_conv_bn", _conv_bn)
    for converter, *pattern in TRACED:
        yield wrapped(converter, "call", _only_with(*pattern))
    yield wrapped(ConstantFolder, "_deduce_value", _unless_kept)
    yield wrapped(qat_utils, "_fold_conv_bn_qat_helper", _qat_folding)
    yield wrapped(HistogramObserver, "_non_linear_param_search", _clip_range)
    yield wrapped(
        _program, "_default_decomposition_table", lambda _: dict(_decompositions(len(sys.modules)))
    )
    yield wrapped(view_ops.ReplaceViewOpsWithViewCopyOpsPass, "call", _views_to_copies)
    yield wrapped(
        export_utils, "_materialize_cpp_cia_ops", lambda fill: _materialized(fill, len(sys.modules))
    )
    yield wrapped(_dataclass, "get_type_hints", lambda _, kind: _type_hints(kind))
    # Passes print the graph into debug messages that are then dropped.
    yield wrapped(fx.GraphModule, "print_readable", lambda *args, **kwargs: "")
    # It reads the source of every frame on the stack, to choose a deprecation warning.
    yield wrapped(XnnpackPartitioner, "_check_if_called_from_to_backend", _nothing)
