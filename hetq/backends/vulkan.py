"""Vulkan: compute shaders for GPUs."""

from contextlib import AbstractContextManager
from typing import Any

from hetq.backends import Backend, Call, Log, Scheme


class Vulkan(Backend):
    name = "vulkan"
    title = "Vulkan"
    schemes = {
        "int8-weights": Scheme(
            "8-bit weights per channel in linear layers; all else in float",
            weight_bits=8,
            granularity="channel",
        ),
        "none": Scheme("Float"),
    }
    takes_float = True
    note = "To run the .pte, build ExecuTorch with EXECUTORCH_BUILD_VULKAN, for a Vulkan GPU."

    def quantizer(self) -> Any:
        if self.scheme == "none":
            return None
        from executorch.backends.vulkan.quantizer import vulkan_quantizer as vulkan

        return vulkan.VulkanQuantizer().set_global(vulkan.get_symmetric_quantization_config())

    def partitioner(self) -> Any:
        return self.recipe().make()

    def recipe(self) -> Call:
        return Call("executorch.backends.vulkan.partitioner.vulkan_partitioner:VulkanPartitioner")

    def logging_to(self, log: Log) -> AbstractContextManager[None]:
        from hetq.upstream.reasons import of_vulkan

        return of_vulkan(log.rejections)

    def explain(self, said: str, op: str) -> str | None:
        return f"Vulkan has no {op} operator" if "no operator implementation" in said else None
