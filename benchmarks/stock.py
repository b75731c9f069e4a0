"""ExecuTorch's own flow, against which hetq is timed: XNNPACK int8 on the whole model."""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.exir import to_edge_transform_and_lower
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from hetq.upstream.runtime import load


def edit(program: ExportedProgram, samples: Sequence[tuple[Any, ...]], shapes: Any = None) -> Any:
    """All that one change of placement costs: prepare, calibrate, convert, export and lower."""
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(program.module(check_guards=False), quantizer)
    with torch.no_grad():
        for sample in samples:
            prepared(*sample)
    exported = torch.export.export(convert_pt2e(prepared), samples[0], dynamic_shapes=shapes)
    return to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])


def emit_and_run(edge: Any, samples: Sequence[tuple[Any, ...]]) -> bytes:
    """What it then costs to see the program's outputs."""
    run = load(pte := edge.to_executorch().buffer)
    for sample in samples:
        run(sample)
    return pte
