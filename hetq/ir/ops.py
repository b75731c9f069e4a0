"""Operators by name, and the families of them that hetq reasons about.

The families serve to describe a saved program, which does not wait for torch to be imported.
"""

from functools import cache, reduce
from importlib import import_module
from typing import Any

from hetq.errors import NAME_THE_LIBRARY, InputError
from hetq.ir.program import ALLOC

QUANTIZE = frozenset(
    {"quantize_per_tensor", "quantize_per_channel", "quantize_per_channel_group"}
    | {"quantize_per_token", "quantize_affine"}
)
DEQUANTIZE = frozenset(f"de{name}" for name in QUANTIZE)
QDQ = QUANTIZE | DEQUANTIZE
PT2E_QDQ = frozenset(name for name in QDQ if name.endswith(("per_tensor", "per_channel")))
"""The others come from layers that were quantized one by one, as by torchao's `quantize_`."""

CONVOLUTIONS = frozenset(
    {"convolution", "conv1d", "conv2d", "conv3d"}
    | {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
)
MATMULS = frozenset({"linear", "addmm", "mm", "bmm", "matmul"})
HEAVY = CONVOLUTIONS | MATMULS
BATCH_NORMS = frozenset({"batch_norm", "_native_batch_norm_legit_no_training"})
NORMS = frozenset(
    {"layer_norm", "native_layer_norm", "rms_norm", "group_norm", "native_group_norm"}
)
GELU_IS_ZERO = -3.5
"""Under this input, to within a thousandth."""
HIDDEN = -255.0
"""As a mask, it switches a score off, and leaves the others steps of 0.01 in 16 bits."""
CLAMPS = frozenset({"relu", "relu6", "hardtanh"})

RESHAPES = frozenset(
    {"view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as"}
    | {"clone", "contiguous", "alias", "detach", "dropout", "lift_fresh", "_clone_dim_order"}
)
REORDERS = RESHAPES | {"permute", "transpose", "t", "movedim"}
"""The output holds exactly the input's values."""
MOVES = REORDERS | {"expand", "slice", "select", "split", "split_with_sizes", "chunk", "getitem"}
"""The output holds some of the input's values."""
JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack"})

_PYTHON_MODULES = ("operator", "math", "torch")


def namespace(op: str) -> str:
    """`aten` for `edge.aten.add.Tensor`."""
    return op.removeprefix("edge.").partition(".")[0]


def family(base: str) -> str:
    """An operator's bare name without the marks of its in-place and copying forms."""
    return base.removesuffix("_copy").removesuffix("_")


def family_of(target: Any) -> str:
    """The family of what an FX node calls, in any dialect."""
    return family(name_of(target).removeprefix("edge.").split(".")[1])


@cache
def name_of(target: Any) -> str:
    from hetq.upstream.torch_names import HigherOrderOperator, OpOverload, aten_op

    if isinstance(target, OpOverload):
        return str(target)
    if isinstance(target, HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if hasattr(target, "to_out_variant"):
        return f"edge.{aten_op(target)}"
    name = getattr(target, "__name__", "")
    for prefix in _PYTHON_MODULES:
        if getattr(import_module(prefix), name, None) is target:
            return f"{prefix}.{name}"
    if target is round:
        return "builtins.round"
    if name == "alloc" and target is resolve(ALLOC):
        return ALLOC
    raise InputError(f"The graph calls {target}, which is not an operator. Export it again.")


@cache
def resolve(name: str) -> Any:
    import torch

    from hetq.upstream.torch_names import edge_ops

    prefix, *path = name.split(".")
    if name == ALLOC:
        return import_module("executorch.exir.memory").alloc
    if prefix == "edge":
        return reduce(getattr, path, edge_ops())
    if prefix in (*_PYTHON_MODULES, "builtins"):
        return getattr(import_module(prefix), path[0])
    if prefix == "torchvision":
        import_module(prefix)
    if not hasattr(getattr(torch.ops, prefix), path[0]):
        raise InputError(
            f"{name} is a custom operator that hetq's workers lack. {NAME_THE_LIBRARY}"
        )
    return reduce(getattr, path, getattr(torch.ops, prefix))


@cache
def parameters_of(target: Any) -> tuple[str, ...]:
    from hetq.upstream.torch_names import schema_of

    schema = schema_of(target)
    return tuple(argument.name for argument in schema.arguments) if schema else ()
