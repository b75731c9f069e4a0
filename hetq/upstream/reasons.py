"""Why Vulkan's and Core ML's partitioners leave a node. Their logs do not say which node."""

from contextlib import AbstractContextManager
from typing import Any

from torch import fx

from hetq.upstream.patching import wrapped


def of_vulkan(rejections: list[tuple[fx.Node, str]]) -> AbstractContextManager[None]:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanSupportedOperators

    def skip(original: Any, support: Any, node: fx.Node, reason: str) -> None:
        rejections.append((node, reason))

    return wrapped(VulkanSupportedOperators, "log_skip", skip)


def of_coreml(rejections: list[tuple[fx.Node, str]]) -> AbstractContextManager[None]:
    from executorch.backends.apple.coreml.partition import coreml_partitioner

    def judge(original: Any, support: Any, submodules: Any, node: fx.Node) -> bool:
        said: list[str] = []
        with wrapped(type(support), "log_once", lambda _, __, message: said.append(message)):
            taken = original(support, submodules, node)
        if said and not taken:
            rejections.append((node, said[0]))
        return taken

    owner = coreml_partitioner._OperatorsSupportedForCoreMLBackend
    return wrapped(owner, "is_node_supported", judge)
