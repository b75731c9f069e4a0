"""An NPU that has no backend yet, known only by what its options say of it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from hetq.backends import StaticOptions, integer_scheme
from hetq.backends.contract.simulated import SimulatedBackend

if TYPE_CHECKING:
    from torch import fx


class DescribedOptions(StaticOptions):
    ops: tuple[str, ...] = Field(
        (
            *("conv2d", "linear", "relu", "hardtanh", "add", "mul", "cat", "max_pool2d"),
            *("avg_pool2d", "adaptive_avg_pool2d", "flatten", "view", "reshape", "permute"),
        ),
        min_length=1,
    )
    """The ATen operators that it has, by the names that the graph shows."""
    dtypes: tuple[Literal["bool", "uint8", "int8", "int16", "int32", "int64"], ...] = ()
    """The types of tensor that it takes besides quantized ones, such as those of indices."""
    max_rank: PositiveInt | None = 4
    """The most axes that a tensor may have."""
    max_kernel: PositiveInt | None = None
    """The longest side of a convolution's or a pool's window."""
    max_channels: PositiveInt | None = None
    """The most input or output channels of a convolution or a linear layer."""

    @field_validator("ops", "dtypes", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("ops")
    @classmethod
    def _bare(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        """`aten.relu_.default`, `aten.relu` and `relu` all name one operator."""
        return tuple(name.removeprefix("aten.").split(".")[0].removesuffix("_") for name in names)


class Described(SimulatedBackend):
    name = "described"
    title = "Described NPU (not deployable)"
    schemes = {
        "int8": integer_scheme("int8"),
        "a8w4": integer_scheme("int8", 4),
        "a16w8": integer_scheme("int16"),
        "a16w4": integer_scheme("int16", 4),
    }
    Options = DescribedOptions
    note = "It is a description of hardware, with no compiler behind it."

    def quantizer(self) -> Any:
        import torch
        from torchao.quantization import pt2e
        from torchao.quantization.pt2e.quantizer import QuantizationSpec

        from hetq.backends.op_lists import OpListQuantizer

        scheme = self.numerics
        wide, top = scheme.is_wide, 7 if scheme.weight_bits == 4 else 127
        dtype = torch.int16 if wide else torch.int8
        activation = QuantizationSpec(
            dtype,
            (pt2e.MinMaxObserver if wide else pt2e.HistogramObserver).with_args(eps=2**-16),
            torch.iinfo(dtype).min,
            torch.iinfo(dtype).max,
            torch.per_tensor_symmetric if wide else torch.per_tensor_affine,
        )
        observer, grid, axis = (
            (pt2e.PerChannelMinMaxObserver, torch.per_channel_symmetric, 0)
            if scheme.granularity == "channel"
            else (pt2e.MinMaxObserver, torch.per_tensor_symmetric, None)
        )
        weight = QuantizationSpec(torch.int8, observer.with_args(eps=2**-16), -top, top, grid, axis)
        return OpListQuantizer(self.why_not, activation, weight)

    def why_not(self, node: fx.Node) -> str | None:
        from hetq.backends.op_lists import op_name
        from hetq.ir import ops
        from hetq.trees import leaves

        limits, op = self.options, op_name(node)
        if op not in limits.ops:
            return f"its description lists no {op} operator"
        held = leaves([near.meta.get("val") for near in (node, *node.all_input_nodes)])
        tensors = [value for value in held if hasattr(value, "dtype")]
        for tensor in tensors:
            dtype = str(tensor.dtype).removeprefix("torch.")
            if not tensor.is_floating_point() and dtype not in limits.dtypes:
                return f"its description lists no {dtype} tensors"
        sizes = {"max_rank": max((tensor.dim() for tensor in tensors), default=0)}
        given: Any = node.args
        if op in ops.CONVOLUTIONS or op == "linear":
            source, weight = given[0].meta["val"], given[1].meta["val"]
            axis = -1 if op == "linear" else 1 - weight.dim()
            sizes["max_channels"] = max(source.shape[axis], node.meta["val"].shape[axis])
            sizes["max_kernel"] = max(weight.shape[2:], default=1)
        elif op.startswith(("max_pool", "avg_pool")):
            sizes["max_kernel"] = max(leaves(given[1]))
        for option, size in sizes.items():
            if (limit := getattr(limits, option)) and size > limit:
                return f"{op} needs {size}, and {option} is {limit}"
        return None
