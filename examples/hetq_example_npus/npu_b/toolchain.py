"""What NPU-B's vendor would ship: a torchao quantizer and an ExecuTorch partitioner."""

from typing import Any, final

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch.export import ExportedProgram
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from hetq.backends.op_lists import OpListPartitioner, OpListQuantizer, listing, only

WHY_NOT = only(
    {"conv2d", "linear", "matmul", "relu", "gelu", "add", "mul", "softmax", "layer_norm"}
    | {"adaptive_avg_pool2d", "flatten", "view", "reshape", "permute", "transpose"}
)


class MseObserver(PerChannelMinMaxObserver):
    """Clips each channel of a weight where the squared error of rounding it is least."""

    def __init__(self, candidates: int, **grid: Any) -> None:
        super().__init__(**grid)
        self.shares = torch.linspace(1, 0.5, candidates)

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        rows, top = weight.detach().flatten(1), self.quant_max
        limits = rows.abs().amax(1).clamp(min=1e-8) * self.shares[:, None]

        def error(limit: torch.Tensor) -> torch.Tensor:
            step = limit[:, None] / top
            return ((rows / step).round().clamp(-top, top) * step - rows).square().sum(1)

        best = torch.stack([error(limit) for limit in limits]).argmin(0, keepdim=True)
        self.max_val = limits.gather(0, best)[0]
        self.min_val = -self.max_val
        return weight


def quantizer(candidates: int) -> OpListQuantizer:
    wide = MinMaxObserver.with_args(eps=2**-16)
    narrow = MseObserver.with_args(candidates=candidates, eps=2**-12)
    return OpListQuantizer(
        WHY_NOT,
        activation=QuantizationSpec(torch.int16, wide, -32767, 32767, torch.per_tensor_symmetric),
        weight=QuantizationSpec(torch.int8, narrow, -7, 7, torch.per_channel_symmetric, ch_axis=0),
    )


@final
class NpuBBackend(BackendDetails):
    @staticmethod
    def preprocess(program: ExportedProgram, compile_specs: Any) -> PreprocessResult:
        return listing(program)  # a real compiler goes here


def partitioner() -> OpListPartitioner:
    return OpListPartitioner(NpuBBackend, WHY_NOT)
