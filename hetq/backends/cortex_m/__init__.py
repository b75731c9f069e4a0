"""Arm Cortex-M, with CMSIS-NN kernels."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from hetq.backends import Call, KernelBackend, ObserverOptions, Scheme
from hetq.backends.contract.deploying import Deploying

if TYPE_CHECKING:
    from torch import fx

    from hetq.ir.program import Step


class CortexMOptions(ObserverOptions):
    target: Literal[
        "cortex-m0",
        "cortex-m0plus",
        "cortex-m3",
        "cortex-m4",
        "cortex-m7",
        "cortex-m23",
        "cortex-m33",
        "cortex-m35p",
        "cortex-m55",
        "cortex-m85",
    ] = "cortex-m55"
    """The core. It decides the kernels' scratch buffers, so the .pte is for that core alone."""


class CortexM(KernelBackend, Deploying):
    name = "cortex-m"
    title = "Arm Cortex-M"
    schemes = {
        "int8": Scheme(
            "8-bit activations, 8-bit weights, per channel in convolutions",
            "int8",
            weight_bits=8,
            granularity="channel",
        )
    }
    packages = ("tosa-tools",)
    Options = CortexMOptions
    library = "hetq.upstream.arm.cortex_m"
    runs_on = "reference"
    on_cpu = True
    bare_metal = True
    takes_moves_alone = False
    note = (
        "The .pte needs a runtime with ExecuTorch's Cortex-M kernels, which this host's lacks. "
        "Accuracy comes from the kernels' Python reference implementations, not from CMSIS-NN."
    )

    @classmethod
    def missing(cls) -> str | None:
        # The passes import those of Arm's NPUs.
        if find_spec("tosa_serializer"):
            return None
        return "Arm's tools: pip install 'executorch[ethos-u]' (Linux, or macOS on Apple silicon)"

    def quantizer(self) -> Any:
        from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

        # Otherwise it takes only channels-last convolutions, and a region's inputs are contiguous.
        return CortexMQuantizer(use_explicit_layout=True)

    def preserved_ops(self) -> Sequence[Any]:
        from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config

        return cortex_m_edge_compile_config().preserve_ops

    def passes(self) -> Any:
        return self.recipe().make()

    def recipe(self) -> Call:
        sdk = "executorch.backends.cortex_m"
        core = Call(
            f"{sdk}.target_config:CortexMTargetConfig.from_target_string", (self.options.target,)
        )
        settings = {"target_config": core, "use_explicit_layout": True}
        return Call(f"{sdk}.passes:CortexMPassManager", kwargs=settings)

    def conversion(self, step: Step) -> Step:
        from hetq.backends.cortex_m.conversions import with_own_kernel

        return with_own_kernel(step)

    def why_not(self, node: fx.Node) -> str | None:
        from hetq.backends.cortex_m.support import why_not

        return why_not(node)

    def is_kernel(self, node: fx.Node) -> bool:
        from hetq.backends.cortex_m.support import is_kernel

        return is_kernel(node)
