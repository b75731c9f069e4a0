"""Qualcomm's AI Engine Direct, as far as it goes without the SDK: its quantizer."""

import os
from typing import Any

from hetq.backends import StaticOptions, integer_scheme
from hetq.backends.contract.simulated import SimulatedBackend


class Qnn(SimulatedBackend):
    name = "qnn"
    title = "Qualcomm QNN (not deployable)"
    schemes = {
        "int8": integer_scheme("uint8"),
        # Qualcomm holds its unsigned 16-bit values in int32.
        "a16w8": integer_scheme("int32"),
        "a16w4": integer_scheme("int32", 4),
    }
    Options = StaticOptions
    note = (
        "Qualcomm's partitioner and compiler need its SDK, which hetq does not drive. "
        "Each op that Qualcomm's quantizer quantizes counts as taken."
    )

    def quantizer(self) -> Any:
        # Left unset, making the quantizer downloads the SDK.
        os.environ.setdefault("QNN_SDK_ROOT", "")
        import torch
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
        from torchao.quantization.pt2e import MinMaxObserver

        mkldnn = torch.backends.mkldnn.enabled
        quantizer = QnnQuantizer()
        # It turns this off on AMD hosts, for every later job of the process.
        torch.backends.mkldnn.enabled = mkldnn
        widths = {"int8": "use_8a8w", "a16w8": "use_16a8w", "a16w4": "use_16a4w"}
        quantizer.set_default_quant_config(
            QuantDtype[widths[self.scheme]],
            # Its default, a moving average, clips to little more than the first sample's range.
            act_observer=MinMaxObserver,
            is_conv_per_channel=self.options.per_channel,
            is_linear_per_channel=self.options.per_channel,
        )
        return quantizer
