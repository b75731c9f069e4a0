"""Qualcomm's own passes, around a region that may have integer ends."""

from typing import Any

from torch.export import ExportedProgram

from hetq.backends.qnn.ends import Ends, made_float
from hetq.backends.qnn.repairs import spell_out_strides
from hetq.upstream import qualcomm


def before_edge(program: ExportedProgram) -> tuple[ExportedProgram, Ends]:
    spell_out_strides(program.graph)
    ends = made_float(program)
    return qualcomm.run_export_passes(program), ends


def on_edge(program: ExportedProgram, specs: Any, ends: Ends) -> list[Any]:
    return qualcomm.edge_passes(program, specs, ends.integer_type)
