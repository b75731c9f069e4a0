"""Arm's VGF, for Vulkan drivers with its ML extensions."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from hetq.backends import Call, DelegateCode
from hetq.backends.arm import SDK, ArmBackend
from hetq.backends.arm import vgf_emulation as emulation

if TYPE_CHECKING:
    from torch import Tensor


class Vgf(ArmBackend):
    name = "vgf"
    title = "Arm VGF"
    packages = ("ai-ml-sdk-model-converter", "ai-ml-emulation-layer-for-vulkan")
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

    def compile_spec(self) -> Call:
        profile = "TOSA-1.0+INT" + "+int16" * self.numerics.is_wide
        return Call(f"{SDK}.vgf:VgfCompileSpec", (profile,))

    def recipe(self) -> Call:
        return Call(f"{SDK}.vgf:VgfPartitioner", (self.compile_spec(),))

    def run(self, code: DelegateCode, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if code.pte is None or emulation.missing():
            return super().run(code, inputs)
        # Loading compiles the shaders, which takes far longer than a run.
        if self._loaded is None or self._loaded[0] is not code:
            self._loaded = code, emulation.load(code.pte())
        return self._loaded[1](inputs)
