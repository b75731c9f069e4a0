"""NPU-A has no multiplier for rescaling, only a shifter. So every scale is a power of two."""

from typing import Any

from hetq.backends import Backend, Scheme


class NpuA(Backend):
    name = "npu-a"
    title = "NPU-A"
    schemes = {
        "pow2-int8": Scheme(
            "8 bits, with one power-of-two scale for each tensor",
            activations="int8",
            weight_bits=8,
            granularity="tensor",
        )
    }
    note = "An example. No runtime has this backend."

    def quantizer(self) -> Any:
        from hetq_example_npus.npu_a import toolchain

        return toolchain.quantizer()

    def partitioner(self) -> Any:
        from hetq_example_npus.npu_a import toolchain

        return toolchain.partitioner()
