"""Static int8 on XNNPACK with each of hetq's recoveries, and beside NNCF's and AIMET's.

    uv run python benchmarks/recovery.py [NAME ...]
    uv run --extra openvino python benchmarks/recovery.py --by nncf [NAME ...]
    uv run --with aimet-torch python benchmarks/recovery.py --by aimet [NAME ...]

All calibrate on 8 samples and are judged on 4 others. Prints a Markdown table.
"""

import argparse
import copy
import os
from typing import Any

import models
import torch
from programs import seconds, sqnr
from torch.utils._pytree import tree_leaves

import hetq
from hetq.upstream.etdump import use_one_thread
from hetq.upstream.runtime import load

OPTIONS = {
    "Plain": {"equalize": False},
    "Default": {},
    "With compensated rounding": {"rounding": "compensated"},
}
NNCF = {
    "Bias correction": {},
    "With SmoothQuant": {"smooth_quant": True},
}
AIMET = {"MinMax": {}, "Sqnr": {}, "Percentile": {"percentile": 99.99}}
"""Its ways to choose a range."""


def plan(options: dict[str, Any]) -> dict[str, Any]:
    target = {"backend": "xnnpack", "options": options}
    return {"targets": {"cpu": target}, "default": "cpu", "require": {"min_sqnr_db": 0}}


def own(module: Any, program: Any, calibration: Any, unseen: Any) -> list[str]:
    """Measured on the runtime, with each time as a share of the first program's."""
    with hetq.open(program, calibration, plan({})) as project:
        runs = [load(project.try_plan(plan(options)).pte) for options in OPTIONS.values()]
    times = seconds(runs, unseen[0])
    return [
        f"{sqnr(run, module, unseen):.1f} dB, {time / times[0]:.2f}x"
        for run, time in zip(runs, times, strict=True)
    ]


def by_nncf(module: Any, program: Any, calibration: Any, unseen: Any) -> list[str]:
    """Simulated in torch, on the XNNPACK quantizer's grids, for linear layers and convolutions."""
    os.environ["NNCF_CI"] = "1"  # which turns its telemetry off
    import nncf
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from nncf.experimental.torch.fx import quantize_pt2e

    def cell(settings: dict[str, Any]) -> str:
        config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
        quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
        # Quantized sums and masks would leave NNCF under 3 dB, whatever its settings.
        quantizer.set_filter_function(lambda node: any(n in node.name for n in ("linear", "conv")))
        graph = copy.deepcopy(program).module(check_guards=False)
        try:
            made = quantize_pt2e(graph, quantizer, nncf.Dataset(calibration), **settings)
        except Exception as error:
            return f"raises {type(error).__name__}"
        with torch.no_grad():
            return f"{sqnr(lambda sample: tree_leaves(made(*sample)), module, unseen):.1f} dB"

    return list(map(cell, NNCF.values()))


def by_aimet(module: Any, program: Any, calibration: Any, unseen: Any) -> list[str]:
    """Simulated in torch. Only linear layers and convolutions are quantized, on both sides."""
    from aimet_torch.nn import QuantizationMixin, compute_encodings
    from aimet_torch.quantization import encoding_analyzer as analyzers
    from aimet_torch.quantization.affine import QuantizeDequantize

    def cell(analyzer: str, **settings: Any) -> str:
        def grid() -> Any:
            chosen = getattr(analyzers, f"{analyzer}EncodingAnalyzer")((), **settings)
            return QuantizeDequantize((), 8, False, encoding_analyzer=chosen)

        made = copy.deepcopy(module)
        for name, layer in list(made.named_modules()):
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d):
                made.set_submodule(name, quantized := QuantizationMixin.from_module(layer))
                rows = len(layer.weight), *[1] * (layer.weight.dim() - 1)
                quantized.param_quantizers["weight"] = QuantizeDequantize(rows, 8, True)
                quantized.input_quantizers[0], quantized.output_quantizers[0] = grid(), grid()
        with torch.no_grad():
            with compute_encodings(made):
                for sample in calibration:
                    made(*sample)
            return f"{sqnr(lambda sample: tree_leaves(made(*sample)), module, unseen):.1f} dB"

    return [cell(name, **settings) for name, settings in AIMET.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["distilbert", "vit", "whisper_encoder", "dinov2", "resnet18"]
    parser.add_argument("names", nargs="*", default=names)
    tools = {"hetq": (OPTIONS, own), "nncf": (NNCF, by_nncf), "aimet": (AIMET, by_aimet)}
    parser.add_argument("--by", choices=tools, default="hetq")
    arguments = parser.parse_args()
    use_one_thread()
    torch.set_num_threads(1)
    columns, measure = tools[arguments.by]
    print(f"| Model | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in arguments.names:
        module, example = getattr(models, name)()
        data = models.samples(name, 8), models.samples(name, 4, seed=1)
        cells = measure(module, torch.export.export(module, example), *data)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
