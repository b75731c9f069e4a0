"""Qualcomm's Hexagon NPU, through AI Engine Direct (QNN). Without its libraries it is simulated."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from hetq.backends import Backend, Scheme, WideningOptions, integer_scheme
from hetq.backends.contract.simulated import SimulatedBackend
from hetq.backends.qnn import libraries

if TYPE_CHECKING:
    from torch import fx
    from torch.export import ExportedProgram

    from hetq.backends.qnn.ends import Ends

Soc = Literal[
    "SM7675", "SM8350", "SM8450", "SM8475", "SM8550", "SM8635", "SM8650", "SM8750", "SM8845",
    "SM8850", "SC8380XP", "SC8480XP", "SA8255", "SA8295", "SA8540", "SA8797", "QCM6490", "QCS9100",
    "SAR2230P", "SSG2115P", "SSG2125P", "SW6100", "SXR1230P", "SXR2230P", "SXR2330P",
]  # fmt: skip
_WIDTHS = {"int8": "use_8a8w", "a16w8": "use_16a8w", "a16w4": "use_16a4w"}
_TOP_OF_A_BIAS = 2**31 - 256


class QnnOptions(WideningOptions):
    soc: Soc = "SM8650"
    """The chip to compile for, as `adb shell getprop ro.soc.model` names it."""


class _Quantizing(Backend):
    """What needs no libraries."""

    name = "qnn"
    schemes = {
        "int8": integer_scheme("uint8"),
        # Qualcomm holds its unsigned 16-bit values in int32.
        "a16w8": integer_scheme("int32"),
        "a16w4": integer_scheme("int32", 4),
        "fp16": Scheme("16-bit float activations and weights", weight_bits=16),
    }
    Options = QnnOptions
    takes_outliers = has_norm_kernels = True

    def quantizer(self) -> Any:
        return self._quantizer(_WIDTHS[self.scheme]) if self.scheme in _WIDTHS else None

    def _quantizer(self, widths: str) -> Any:
        libraries.forbid_download()
        from executorch.backends.qualcomm.quantizer.quantizer import QuantDtype
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from torchao.quantization.pt2e import MinMaxObserver

        from hetq.backends.qnn.quantizer import MaskingQuantizer

        with libraries.keeping_mkldnn():
            quantizer = MaskingQuantizer(soc_model=QcomChipset[self.options.soc])
        quantizer.set_default_quant_config(
            QuantDtype[widths],
            # Its default, a moving average, clips to little more than the first sample's range.
            act_observer=MinMaxObserver,
            is_conv_per_channel=self.options.per_channel,
            is_linear_per_channel=self.options.per_channel,
        )
        return quantizer

    def widen(self, quantizer: Any, chosen: Callable[[fx.Node], bool]) -> None:
        from hetq.backends.qnn.quantizer import is_wide

        wide = self._quantizer(_WIDTHS["a16w8"]).default_quant_config
        quantizer.set_submodule_qconfig_list([(lambda node: is_wide(node, chosen), wide)])

    def adjust(self, spec: Any, constant: bool) -> Any:
        """2**31 - 1 rounds up in float32, so a norm's largest bias would wrap round to negative."""
        if constant and (spec.quant_max or 0) > _TOP_OF_A_BIAS:
            return replace(spec, quant_min=-_TOP_OF_A_BIAS, quant_max=_TOP_OF_A_BIAS)
        return super().adjust(spec, constant)

    def rewrite(self, module: fx.GraphModule) -> list[tuple[fx.Node, str]]:
        from hetq.backends.qnn.repairs import convolve_batch_norms

        return convolve_batch_norms(module)

    def explain(self, said: str, op: str) -> str | None:
        return said


class Hexagon(_Quantizing):
    title = "Qualcomm Hexagon"
    packages = (libraries.PACKAGE,)
    note = "The .pte is for one SoC, and needs Qualcomm's libraries on the device."
    runs_on = "emulator"
    takes_any_grid = True
    overhead = 60
    _ends: Ends

    def __init__(self, options: Any, scheme: str) -> None:
        super().__init__(options, scheme)
        # The program holds 16-bit values in int32, and the NPU would read them as uint16.
        self.passes_integers = not self.numerics.is_wide

    @classmethod
    def note_here(cls) -> str:
        return (
            f"{cls.note} Accuracy comes from the compiled bytes, on Qualcomm's x86 emulator. "
            f"The libraries are from {libraries.find().words}, under Qualcomm's licence."
        )

    def partitioner(self) -> Any:
        from hetq.backends.qnn.partitioner import ExplainingPartitioner

        return ExplainingPartitioner(self._specs())

    @contextmanager
    def context(self) -> Iterator[None]:
        from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext

        libraries.load()
        with libraries.keeping_mkldnn(), QnnManagerContext({self.method: self._specs()}):
            yield

    def before_edge(self, program: ExportedProgram) -> ExportedProgram:
        from hetq.backends.qnn import passes

        program, self._ends = passes.before_edge(program)
        return program

    def edge_passes(self, program: ExportedProgram) -> Sequence[Any]:
        from hetq.backends.qnn import passes

        return passes.on_edge(program, self._specs(), self._ends)

    def after_lowering(self, program: ExportedProgram) -> None:
        from hetq.backends.qnn import rounding

        rounding.restore(program)
        self._ends.retype(program)

    def load_emulator(self) -> None:
        libraries.load()

    def _specs(self) -> Any:
        libraries.forbid_download()
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from executorch.backends.qualcomm.utils import utils

        htp = utils.generate_htp_compiler_spec(use_fp16=self.scheme == "fp16")
        return utils.generate_qnn_executorch_compiler_spec(QcomChipset[self.options.soc], htp)


class SimulatedHexagon(_Quantizing, SimulatedBackend):
    title = "Qualcomm Hexagon (not deployable)"
    note = (
        "Each op that Qualcomm's quantizer quantizes counts as taken. "
        f"To compile, hetq needs {libraries.find().words}."
    )

    def partitioner(self) -> Any:
        if self.scheme in _WIDTHS:
            return super().partitioner()
        from hetq.backends.op_lists import HetqNotDeployable
        from hetq.backends.qnn.partitioner import FloatOpsPartitioner

        known = self._quantizer(_WIDTHS["int8"]).get_supported_ops()
        return FloatOpsPartitioner(HetqNotDeployable, known)

    def after_lowering(self, program: ExportedProgram) -> None:
        if self.scheme not in _WIDTHS:
            from hetq.backends.qnn import rounding

            rounding.restore(program)


Qnn: type[Backend] = Hexagon if libraries.find().folder else SimulatedHexagon
