"""XNNPACK: optimized CPU kernels."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from hetq.backends import Backend, Call, Log, Scheme, StaticOptions, integer_scheme
from hetq.backends.contract.compiled import DelegateCode, Stencil
from hetq.backends.contract.deploying import Deploying

if TYPE_CHECKING:
    from torch import fx

    from hetq.ir.interpret import Interpreter


class XnnpackOptions(StaticOptions):
    group_size: int = Field(32, gt=0, multiple_of=32)
    """How many weights share a scale in the int4-grouped scheme."""
    embedding_bits: Literal[4, 8] = 8
    """Of a large embedding's table, in the schemes with integer weights."""


class Xnnpack(Backend, Deploying):
    name = "xnnpack"
    title = "XNNPACK"
    schemes = {
        "int8": replace(integer_scheme("int8"), dynamic_form="int8-dynamic"),
        "int8-dynamic": Scheme(
            "8-bit weights per channel; activations quantized at run time",
            "int8",
            dynamic=True,
            weight_bits=8,
            granularity="channel",
        ),
        "int4-grouped": Scheme(
            "As int8-dynamic, but linear layers have 4-bit weights in groups",
            "int8",
            dynamic=True,
            weight_bits=4,
            granularity="block",
            block_size=32,
        ),
        "fp16": Scheme("16-bit floats in convolutions and linear layers"),
        "none": Scheme("Float"),
    }
    Options = XnnpackOptions
    runs_on = "runtime"
    takes_float = True
    takes_any_grid = True
    never_takes = frozenset({"layer_norm", "native_layer_norm"})
    scales_rows = True
    on_cpu = True

    @property
    def numerics(self) -> Scheme:
        scheme = replace(super().numerics, embedding_bits=self.options.embedding_bits)
        return replace(scheme, block_size=scheme.block_size and self.options.group_size)

    def quantizer(self) -> Any:
        if self.scheme == "none":
            return None
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

        # XNNPACK's dynamic kernels have per-channel weights only.
        dynamic = self.scheme != "int8"
        config = xnnpack.get_symmetric_quantization_config(
            is_per_channel=self.options.per_channel or dynamic, is_dynamic=dynamic
        )
        if self.scheme in ("fp16", "int4-grouped"):
            from hetq.backends.xnnpack.quantizers import GroupedWeights, HalfPrecision

            if self.scheme == "fp16":
                return HalfPrecision()
            return GroupedWeights(self.options.group_size).set_global(config)
        return xnnpack.XNNPACKQuantizer().set_global(config)

    def half_arithmetic(self) -> type[Interpreter] | None:
        if self.scheme != "fp16":
            return None
        from hetq.backends.xnnpack.half import HalfSums

        return HalfSums

    def partitioner(self) -> Any:
        return self.recipe().make()

    def stencil(self, code: DelegateCode, weights: Mapping[str, Any]) -> Stencil | None:
        from hetq.backends.xnnpack.stencil import stencil

        return stencil(code, weights)

    def recipe(self) -> Call:
        return Call("executorch.backends.xnnpack.partition.xnnpack_partitioner:XnnpackPartitioner")

    @contextmanager
    def logging_to(self, log: Log) -> Iterator[None]:
        class Listener(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                why: Any = record.msg
                if hasattr(why, "reason"):
                    log.rejections.append((why.node, why.reason))
                if record.levelno >= heard:  # a watched script logs what it would have
                    usual.callHandlers(record)

        logger = logging.getLogger("executorch.backends.xnnpack.partition")
        usual, heard = logging.Logger(logger.name), logger.getEffectiveLevel()
        usual.parent, usual.propagate, usual.handlers = (
            logger.parent,
            logger.propagate,
            logger.handlers,
        )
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
