"""Apple's Core ML."""

from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

from hetq.backends import Backend, Call, Log, ObserverOptions, Scheme, integer_scheme
from hetq.backends.contract.deploying import Deploying

_SDK = "executorch.backends.apple.coreml"
_IOS_17 = 8
"""Its value in `coremltools.target`."""


class CoreMl(Backend, Deploying):
    name = "coreml"
    title = "Core ML"
    schemes = {
        "int8": integer_scheme("uint8", note="; needs iOS 17 or macOS 14"),
        "none": Scheme("Not quantized; Core ML computes in 16-bit floats"),
    }
    packages = ("coremltools",)
    Options = ObserverOptions
    overhead = 300  # its quantizer traces each of its patterns again for every graph
    takes_float = True
    passes_integers = False
    dynamic_drawback = "Core ML runs such a model on the CPU or the GPU, off the Neural Engine"
    note = "The .pte runs on Apple devices. The simulation leaves out its 16-bit float arithmetic."

    @classmethod
    def missing(cls) -> str | None:
        if find_spec("coremltools"):
            return None
        return "coremltools: pip install coremltools (macOS, or Linux on x86-64)"

    def quantizer(self) -> Any:
        if self.scheme == "none":
            return None
        from coremltools.optimize.torch.quantization import LinearQuantizerConfig
        from executorch.backends.apple.coreml.quantizer import CoreMLQuantizer

        chosen = {"quantization_scheme": "affine", "weight_per_channel": True}
        return CoreMLQuantizer(LinearQuantizerConfig.from_dict({"global_config": chosen}))

    def adjust(self, spec: Any, constant: bool) -> Any:
        """It asks for fake quantizers, as for training. Calibration wants their observers."""
        from dataclasses import replace

        from torchao.quantization import pt2e

        if "channel" in str(spec.qscheme):
            axis = spec.observer_or_fake_quant_ctr(qscheme=spec.qscheme, dtype=spec.dtype).ch_axis
            observer = pt2e.PerChannelMinMaxObserver
            return replace(spec, observer_or_fake_quant_ctr=observer, ch_axis=axis)
        observer = pt2e.MinMaxObserver if constant else pt2e.HistogramObserver
        return super().adjust(replace(spec, observer_or_fake_quant_ctr=observer), constant)

    def partitioner(self) -> Any:
        return self.recipe().make()

    def recipe(self) -> Call:
        oldest = None if self.scheme == "none" else Call("coremltools:target", (_IOS_17,))
        specs = Call(
            f"{_SDK}.compiler:CoreMLBackend.generate_compile_specs",
            kwargs={"minimum_deployment_target": oldest},
        )
        return Call(f"{_SDK}.partition:CoreMLPartitioner", kwargs={"compile_specs": specs})

    def logging_to(self, log: Log) -> AbstractContextManager[None]:
        from hetq.upstream.reasons import of_coreml

        return of_coreml(log.rejections)
