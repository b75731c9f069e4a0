"""Qualcomm's own flow in ExecuTorch, with nothing of hetq: the whole model, for SM8650."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils
from torch.export import ExportedProgram
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

os.environ.setdefault("QNN_SDK_ROOT", "")  # or ExecuTorch downloads an SDK


def quantized(
    program: ExportedProgram, samples: Sequence[tuple[Any, ...]], wide: bool = False
) -> torch.nn.Module:
    """With the observer and the weight grids that hetq uses."""
    quantizer = QnnQuantizer(soc_model=QcomChipset.SM8650)
    quantizer.set_default_quant_config(
        QuantDtype.use_16a8w if wide else QuantDtype.use_8a8w,
        act_observer=MinMaxObserver,
        is_conv_per_channel=True,
        is_linear_per_channel=True,
    )
    prepared = prepare_pt2e(program.module(check_guards=False), quantizer)
    with torch.no_grad():
        for sample in samples:
            prepared(*sample)
    return convert_pt2e(prepared)


def lowered(module: torch.nn.Module, example: tuple[Any, ...]) -> Any:
    """Qualcomm's libraries must be loaded, or on the search path."""
    htp = utils.generate_htp_compiler_spec(use_fp16=False)
    specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, htp)
    return utils.to_edge_transform_and_lower_to_qnn(module, example, specs)
