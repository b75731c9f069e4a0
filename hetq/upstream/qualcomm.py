"""Qualcomm's passes. The public function that runs them makes a partitioner of its own."""

from collections.abc import Callable
from typing import Any

import torch
from executorch.backends.qualcomm._passes import TagQuantIO
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.utils.constants import (
    QCOM_PASS_ACTIVATE_KEY,
    QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY,
)
from torch import fx
from torch.export import ExportedProgram


def run_export_passes(program: ExportedProgram) -> ExportedProgram:
    return get_qnn_pass_manager_cls()().transform_for_export_pipeline(program)


def edge_passes(
    program: ExportedProgram, specs: Any, integer_type: Callable[[fx.Node], torch.dtype | None]
) -> list[Any]:
    """`integer_type` tells the ends at which the delegate is not to convert from or to float."""
    manager = get_qnn_pass_manager_cls()()
    jobs = manager.get_capture_program_passes()
    jobs[TagQuantIO][QCOM_PASS_ACTIVATE_KEY] = True
    jobs[TagQuantIO][QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY]["get_quant_io_dtype_fn"] = integer_type
    return manager.get_to_edge_transform_passes(program, passes_job=jobs, compiler_specs=specs)
