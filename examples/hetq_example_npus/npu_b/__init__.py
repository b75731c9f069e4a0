"""NPU-B has wide activations and little memory for weights."""

from typing import Any

from pydantic import Field

from hetq.backends import Backend, BackendOptions, integer_scheme


class NpuBOptions(BackendOptions):
    candidates: int = Field(20, ge=1, le=200)
    """How many clipping ranges to try for each channel of a weight."""


class NpuB(Backend):
    name = "npu-b"
    title = "NPU-B"
    schemes = {"a16w4": integer_scheme("int16", 4, note=" with least squared error")}
    Options = NpuBOptions
    note = "An example. No runtime has this backend."

    def quantizer(self) -> Any:
        from hetq_example_npus.npu_b import toolchain

        return toolchain.quantizer(self.options.candidates)

    def partitioner(self) -> Any:
        from hetq_example_npus.npu_b import toolchain

        return toolchain.partitioner()
