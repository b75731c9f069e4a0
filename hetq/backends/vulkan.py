"""Vulkan: compute shaders for GPUs."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

from hetq.backends import Backend, BackendOptions, Call, Log, Scheme
from hetq.backends.contract.deploying import Deploying


class VulkanOptions(BackendOptions):
    dynamic_shapes: bool = False
    """Takes only ops that can be resized. Left out, it is on for a model with dynamic sizes."""


class Vulkan(Backend, Deploying):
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
    Options = VulkanOptions
    takes_float = True
    note = "To run the .pte, build ExecuTorch with EXECUTORCH_BUILD_VULKAN, for a Vulkan GPU."

    @classmethod
    def implied(
        cls, options: Mapping[str, Any], beside: Collection[str], dynamic: bool
    ) -> Mapping[str, Any]:
        return {"dynamic_shapes": True} if dynamic else {}

    def quantizer(self) -> Any:
        if self.scheme == "none":
            return None
        from executorch.backends.vulkan.quantizer import vulkan_quantizer as vulkan

        return vulkan.VulkanQuantizer().set_global(vulkan.get_symmetric_quantization_config())

    def partitioner(self) -> Any:
        return self.recipe().make()

    def recipe(self) -> Call:
        module = "executorch.backends.vulkan.partitioner.vulkan_partitioner"
        settings = ({"require_dynamic_shapes": True},) if self.options.dynamic_shapes else ()
        return Call(f"{module}:VulkanPartitioner", settings)

    def logging_to(self, log: Log) -> AbstractContextManager[None]:
        from hetq.upstream.reasons import of_vulkan

        return of_vulkan(log.rejections)

    def explain(self, said: str, op: str) -> str | None:
        return f"Vulkan has no {op} operator" if "no operator implementation" in said else None
