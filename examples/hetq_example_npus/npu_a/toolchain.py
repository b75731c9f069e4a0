"""What NPU-A's vendor would ship: a torchao quantizer and an ExecuTorch partitioner."""

from typing import Any, final

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch.export import ExportedProgram
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from hetq.backends.op_lists import OpListPartitioner, OpListQuantizer, listing, only

WHY_NOT = only({"conv2d", "linear", "relu", "add", "max_pool2d", "flatten", "view", "reshape"})


class PowerOfTwoObserver(MinMaxObserver):
    """The least power of two that clips nothing."""

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        scale, zero_point = super().calculate_qparams()
        return scale.log2().ceil().exp2(), zero_point


def quantizer() -> OpListQuantizer:
    spec = QuantizationSpec(torch.int8, PowerOfTwoObserver, -127, 127, torch.per_tensor_symmetric)
    return OpListQuantizer(WHY_NOT, activation=spec, weight=spec)


@final
class NpuABackend(BackendDetails):
    @staticmethod
    def preprocess(program: ExportedProgram, compile_specs: Any) -> PreprocessResult:
        return listing(program)  # a real compiler goes here


def partitioner() -> OpListPartitioner:
    return OpListPartitioner(NpuABackend, WHY_NOT)
