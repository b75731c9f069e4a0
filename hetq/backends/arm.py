"""Arm's backends. Both go through TOSA, which Arm's reference model runs on the host."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from hetq.backends import vgf_emulation as emulation
from hetq.backends.contract import Backend, DelegateCode, Log, StaticOptions

if TYPE_CHECKING:
    from torch import Tensor, fx


class ArmBackend(Backend):
    schemes = {
        "int8": "8-bit activations, 8-bit weights per channel",
        "a16w8": "16-bit activations, 8-bit weights per channel",
    }
    activations = {"int8": "int8", "a16w8": "int16"}
    Options = StaticOptions
    runs_on = "reference"
    takes_any_grid = True
    quantizes_bodies = True
    takes_moves_alone = False

    @classmethod
    def missing(cls) -> str | None:
        if find_spec("tosa_serializer") and find_spec("ethosu"):
            return None
        return "Arm's tools: pip install 'executorch[ethos-u]' (Linux, or macOS on Apple silicon)"

    @abstractmethod
    def compile_spec(self) -> Any: ...

    def quantizer(self) -> Any:
        from executorch.backends.arm.quantizer import arm_quantizer as arm

        if self.scheme == "a16w8":
            config = arm.get_symmetric_a16w8_quantization_config(self.options.per_channel)
        else:
            config = arm.get_symmetric_quantization_config(self.options.per_channel)
        return arm.TOSAQuantizer(self.compile_spec()).set_global(config)

    def logging_to(self, log: Log) -> AbstractContextManager[None]:
        from hetq.upstream.arm import listening

        return listening(log.rejections, log.runnable, log.rescales, log.estimates)

    def explain(self, said: str, op: str) -> str | None:
        if "BaseTOSASupportList" in said:
            return f"{self.title} has no {op} operator"
        if "not marked as quantized" in said or "not quantized" in said:
            return f"Arm's quantizer leaves {op} in float here, and the NPU runs only integers"
        if "only ops which are removed" in said:
            return "it only reshapes, and no op around it is on the same target"
        if "had fp dtype" in said:
            return f"{op} would read a float tensor, and the NPU runs only integers"
        return None

    def rewrite(self, module: fx.GraphModule) -> list[tuple[fx.Node, str]]:
        from hetq.backends.arm_repairs import rewrite

        return rewrite(module)

    def repair(self, quantized: fx.GraphModule) -> list[tuple[fx.Node, str]]:
        from hetq.backends.arm_repairs import repair

        return repair(quantized)

    def run(self, code: DelegateCode, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        import torch
        import tosa_reference_model as reference

        outputs, status = reference.run(
            code.runnable or code.processed,
            [tensor.contiguous().numpy() for tensor in inputs],
            verbosity="NONE",
        )
        if status != reference.GraphStatus.TOSA_VALID:
            raise RuntimeError(f"The TOSA reference model finds the graph {status.name}")
        return [torch.from_numpy(output) for output in outputs]


class Tosa(ArmBackend):
    name = "tosa"
    title = "TOSA"
    note = (
        "ExecuTorch's Python runtime has no TOSA backend, so it cannot load this .pte. "
        "Accuracy comes from Arm's reference model."
    )

    def compile_spec(self) -> Any:
        from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec

        return TosaCompileSpec("TOSA-1.0+INT+cf" + "+int16" * (self.scheme == "a16w8"))

    def partitioner(self) -> Any:
        from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

        return TOSAPartitioner(self.compile_spec())


class EthosUOptions(StaticOptions):
    target: Literal[
        "ethos-u55-32",
        "ethos-u55-64",
        "ethos-u55-128",
        "ethos-u55-256",
        "ethos-u65-256",
        "ethos-u65-512",
        "ethos-u85-128",
        "ethos-u85-256",
        "ethos-u85-512",
        "ethos-u85-1024",
        "ethos-u85-2048",
    ] = "ethos-u85-256"
    """The NPU and its number of MAC units."""
    memory_mode: (
        Literal["Sram_Only", "Shared_Sram", "Dedicated_Sram_384KB", "Dedicated_Sram_512KB"] | None
    ) = None
    """Vela's memory mode. Left out, ExecuTorch's default for the NPU."""


class EthosU(ArmBackend):
    name = "ethos-u"
    title = "Arm Ethos-U"
    Options = EthosUOptions
    runs_its_own_bytes = False
    note = (
        "The .pte runs on an Ethos-U device, not on this host. "
        "Accuracy comes from the TOSA that Vela compiled, on Arm's reference model."
    )

    def compile_spec(self) -> Any:
        from executorch.backends.arm.ethosu import EthosUCompileSpec

        return EthosUCompileSpec(self.options.target, memory_mode=self.options.memory_mode)

    def partitioner(self) -> Any:
        from executorch.backends.arm.ethosu import EthosUPartitioner

        return EthosUPartitioner(self.compile_spec())


class Vgf(ArmBackend):
    name = "vgf"
    title = "Arm VGF"
    runs_its_own_bytes = False
    quantizes_bodies = False
    note = "The .pte needs a Vulkan driver with Arm's ML extensions."
    _loaded: tuple[DelegateCode, Any] | None = None

    @classmethod
    def note_here(cls) -> str:
        if needed := emulation.missing():
            return (
                f"{cls.note} Accuracy comes from the TOSA that was converted, on Arm's reference "
                f"model. To run the VGF itself, hetq needs {needed}."
            )
        return f"{cls.note} Accuracy comes from the VGF itself, on Arm's emulation layer."

    @classmethod
    def missing(cls) -> str | None:
        if find_spec("model_converter"):
            return super().missing()
        return "Arm's model converter: pip install 'hetq[vgf]'"

    def compile_spec(self) -> Any:
        from executorch.backends.arm.vgf import VgfCompileSpec

        return VgfCompileSpec("TOSA-1.0+INT+int16" if self.scheme == "a16w8" else "TOSA-1.0+INT")

    def partitioner(self) -> Any:
        from executorch.backends.arm.vgf import VgfPartitioner

        return VgfPartitioner(self.compile_spec())

    def run(self, code: DelegateCode, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if code.pte is None or emulation.missing():
            return super().run(code, inputs)
        # Loading compiles the shaders, which takes far longer than a run.
        if self._loaded is None or self._loaded[0] is not code:
            self._loaded = code, emulation.load(code.pte())
        return self._loaded[1](inputs)
