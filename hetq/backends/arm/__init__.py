"""What Arm's backends share, and TOSA, which all go through and a reference model runs."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar

from hetq.backends import Backend, Call, DelegateCode, Log, StaticOptions, integer_scheme

if TYPE_CHECKING:
    from torch import Tensor, fx

SDK = "executorch.backends.arm"


class ArmBackend(Backend):
    schemes = {"int8": integer_scheme("int8"), "a16w8": integer_scheme("int16")}
    packages: ClassVar[Sequence[str]] = ("tosa-tools",)
    Options: ClassVar[type[StaticOptions]] = StaticOptions
    runs_on = "reference"
    takes_any_grid = True
    quantizes_bodies = True
    takes_moves_alone = False
    takes_outliers = True

    @classmethod
    def missing(cls) -> str | None:
        if find_spec("tosa_serializer") and find_spec("ethosu"):
            return None
        return "Arm's tools: pip install 'executorch[ethos-u]' (Linux, or macOS on Apple silicon)"

    @abstractmethod
    def compile_spec(self) -> Call: ...

    @abstractmethod
    def recipe(self) -> Call: ...

    def quantizer(self) -> Any:
        from hetq.backends.arm.quantizer import ArmQuantizer

        return ArmQuantizer(
            self.compile_spec().make(), self.numerics.is_wide, self.options.per_channel
        )

    def widen(self, quantizer: Any, chosen: Callable[[fx.Node], bool]) -> None:
        quantizer.widen(chosen)

    def partitioner(self) -> Any:
        return self.recipe().make()

    def logging_to(self, log: Log) -> AbstractContextManager[None]:
        from hetq.upstream.arm.hooks import listening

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
        from hetq.backends.arm.repairs import rewrite

        return rewrite(module)

    def repair(self, quantized: fx.GraphModule) -> list[tuple[fx.Node, str]]:
        from hetq.backends.arm.repairs import repair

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

    def compile_spec(self) -> Call:
        profile = "TOSA-1.0+INT+cf" + "+int16" * self.numerics.is_wide
        return Call(f"{SDK}.tosa.compile_spec:TosaCompileSpec", (profile,))

    def recipe(self) -> Call:
        return Call(f"{SDK}.tosa.partitioner:TOSAPartitioner", (self.compile_spec(),))
