"""XNNPACK: optimized CPU kernels."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from hetq.backends.contract import Backend, Log

if TYPE_CHECKING:
    from torch import fx


class Xnnpack(Backend):
    name = "xnnpack"
    title = "XNNPACK"
    schemes = {
        "int8": "8-bit activations, 8-bit weights per channel",
        "int8-dynamic": "8-bit weights per channel; activations quantized at run time",
        "none": "Float",
    }
    activations = {"int8": "int8"}
    runs_on = "runtime"
    takes_float = True
    takes_any_grid = True

    def quantizer(self) -> Any:
        if self.scheme == "none":
            return None
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        config = xnnpack.get_symmetric_quantization_config(
            is_per_channel=True, is_dynamic=self.scheme == "int8-dynamic"
        )
        return xnnpack.XNNPACKQuantizer().set_global(config)

    def partitioner(self) -> Any:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return XnnpackPartitioner()

    @contextmanager
    def logging_to(self, log: Log) -> Iterator[None]:
        class Listener(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                why: Any = record.msg
                if hasattr(why, "reason"):
                    log.rejections.append((why.node, why.reason))

        logger = logging.getLogger("executorch.backends.xnnpack.partition")
        before = logger.level, logger.propagate, logger.handlers
        logger.setLevel(logging.DEBUG)
        logger.propagate, logger.handlers = False, [Listener()]
        try:
            yield
        finally:
            level, logger.propagate, logger.handlers = before
            logger.setLevel(level)

    def explain(self, said: str, op: str) -> str | None:
        if "bias to be a static param" in said:
            return f"the bias of {op} is quantized or computed, and XNNPACK needs it in float"
        return None

    def supports(self, node: fx.Node) -> bool:
        from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
        from executorch.exir.backend.canonical_partitioners.config_partitioner import (
            format_target_name,
        )

        name = format_target_name(getattr(node.target, "__name__", ""))
        return any(config.target_name == name for config in ALL_PARTITIONER_CONFIGS)
