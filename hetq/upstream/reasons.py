"""Why some partitioners leave a node. Their logs do not say which node."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import fx

from hetq.upstream.patching import wrapped


def of_vulkan(rejections: list[tuple[fx.Node, str]]) -> AbstractContextManager[None]:
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanSupportedOperators

    def skip(original: Any, support: Any, node: fx.Node, reason: str) -> None:
        rejections.append((node, reason))
        original(support, node, reason)

    return wrapped(VulkanSupportedOperators, "log_skip", skip)


def of_coreml(rejections: list[tuple[fx.Node, str]]) -> AbstractContextManager[None]:
    from executorch.backends.apple.coreml.partition import coreml_partitioner

    def judge(original: Any, support: Any, submodules: Any, node: fx.Node) -> bool:
        said: list[str] = []

        def log(log_once: Any, owner: Any, message: str) -> None:
            said.append(message)
            log_once(owner, message)

        with wrapped(type(support), "log_once", log):
            taken = original(support, submodules, node)
        if said and not taken:
            rejections.append((node, said[0]))
        return taken

    owner = coreml_partitioner._OperatorsSupportedForCoreMLBackend
    return wrapped(owner, "is_node_supported", judge)


def of_qualcomm(heard: Callable[[fx.Node, bool, list[str]], None]) -> AbstractContextManager[None]:
    """Tells of each node that is turned down: whether by the user's wish, and what was logged."""
    from executorch.backends.qualcomm.partition import qnn_partitioner

    def judge(original: Any, support: Any, submodules: Any, node: fx.Node) -> bool:
        said: list[str] = []

        def note(record: logging.LogRecord) -> bool:
            said.append(record.getMessage())
            return True

        qnn_partitioner.logger.addFilter(note)
        try:
            taken = original(support, submodules, node)
        finally:
            qnn_partitioner.logger.removeFilter(note)
        if not taken and node.op == "call_function":
            skipped = {*(support.skip_node_id_set or ()), *(support.skip_node_op_set or ())}
            heard(
                node,
                not skipped.isdisjoint([node.name, getattr(node.target, "__name__", "")]),
                said,
            )
        return taken

    return wrapped(qnn_partitioner.QnnOperatorSupport, "is_node_supported", judge)
