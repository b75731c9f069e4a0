"""Arm Cortex-M, with CMSIS-NN kernels."""

from typing import Any

from hetq.backends.contract import ObserverOptions
from hetq.backends.simulated import SimulatedBackend


class CortexM(SimulatedBackend):
    name = "cortex-m"
    title = "Arm Cortex-M (not deployable)"
    schemes = {"int8": "8-bit activations, 8-bit weights, per channel in convolutions"}
    activations = {"int8": "int8"}
    Options = ObserverOptions
    note = (
        "It lowers to kernels and not to a delegate, and hetq links only delegates. "
        "Each op that Arm's Cortex-M quantizer quantizes counts as taken."
    )

    def quantizer(self) -> Any:
        from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

        # Otherwise it takes only channels-last convolutions, and a region's inputs are contiguous.
        return CortexMQuantizer(use_explicit_layout=True)
