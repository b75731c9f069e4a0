"""Intel's OpenVINO, on the CPU."""

from __future__ import annotations

import os
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from hetq.backends import Backend, Call, ObserverOptions, Scheme, integer_scheme

if TYPE_CHECKING:
    from torch import fx


class OpenVinoOptions(ObserverOptions):
    weight_bits: Literal[7, 8] = 7
    """8 is right only on a CPU with VNNI or AMX. Others add pairs of products in 16 bits."""


class OpenVino(Backend):
    name = "openvino"
    title = "OpenVINO"
    schemes = {"int8": integer_scheme("uint8", 7), "none": Scheme("Float")}
    packages = ("openvino", "nncf")
    # Both packages read these as they are imported, and report usage unless they are set.
    environment = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}
    # It compiles a quantize as a rounding in float and a dequantize as nothing, so neither can
    # stand without the other.
    passes_integers = False
    Options = OpenVinoOptions
    runs_on = "runtime"
    on_cpu = True
    takes_float = True
    folds_weights = False
    note = "It compiles for this host's CPU."

    @classmethod
    def missing(cls) -> str | None:
        if find_spec("openvino") and find_spec("nncf"):
            return None
        return "OpenVINO and NNCF: pip install 'hetq[openvino]' (Linux or Windows)"

    @property
    def numerics(self) -> Scheme:
        scheme = super().numerics
        return replace(scheme, weight_bits=scheme.weight_bits and self.options.weight_bits)

    def quantizer(self) -> Any:
        if self.scheme == "none":
            return None
        os.environ.update(self.environment)
        from executorch.backends.openvino.quantizer import OpenVINOQuantizer, QuantizationMode

        # The other modes raise on a layer norm.
        return OpenVINOQuantizer(mode=QuantizationMode.INT8_TRANSFORMER)

    def adjust(self, spec: Any, constant: bool) -> Any:
        import torch

        if spec.quant_min < 0:
            # 2 × 255 × 64 fits in 16 bits, and 2 × 255 × 128 does not.
            half = 2 ** (self.options.weight_bits - 1)
            return replace(spec, quant_min=-half, quant_max=half - 1)
        # The range is always 0 to 255, but the type may be given as signed.
        return super().adjust(replace(spec, dtype=torch.uint8), constant)

    def partitioner(self) -> Any:
        os.environ.update(self.environment)
        return self.recipe().make()

    def recipe(self) -> Call:
        device = Call("executorch.exir.backend.backend_details:CompileSpec", ("device", b"CPU"))
        return Call("executorch.backends.openvino.partitioner:OpenvinoPartitioner", ([device],))

    def supports(self, node: fx.Node) -> bool:
        os.environ.update(self.environment)
        from executorch.backends.openvino.partitioner import OpenvinoOperatorsSupport

        return OpenvinoOperatorsSupport().is_node_supported(None, node)
