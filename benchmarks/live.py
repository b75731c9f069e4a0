"""Times edits in hetq and in the stock flow, side by side. Prints two Markdown tables.

    uv run python benchmarks/live.py [NAME ...] [--repeats 3]

Both start from an exported program and 16 samples, in warm processes, and may use every core.
"""

import argparse
import copy
import os
import tempfile
import time
from collections import defaultdict
from concurrent.futures import wait
from pathlib import Path
from statistics import median
from typing import Any

import models
import stock
import torch
from clock import Clocked

import hetq
from hetq.jobs.pool import shared_workers

BLOCKS = {
    "resnet18": ["layer2.1", "layer3.0", "layer3.1"],
    "mobilenet_v2": [f"features.{n}" for n in (6, 9, 12)],
    "vit": [f"*.layer*.{n}" for n in (4, 6, 8)],
    "distilbert": [f"*.layer.{n}" for n in (1, 2, 3)],
    "efficientnet": ["features.3.1", "features.4.1", "features.5.1"],
    "whisper_encoder": [f"*layers.{n}" for n in (1, 2)],
    # No speed work was done on these.
    "resnet50": ["layer2.1", "layer3.2", "layer4.1"],
    "deit_tiny": [f"blocks.{n}" for n in (4, 6, 8)],
}
PLAN = {
    "targets": {
        "cpu": {"backend": "xnnpack"},
        "float": {"backend": "xnnpack", "quantization": "none"},
        "cpu2": {"backend": "xnnpack"},
        "npu": {"backend": "ethos-u"},
    },
    "default": "cpu",
    "require": {"min_sqnr_db": -100},  # two of the models are untrained
}
Times = dict[str, list[float]]


def warm_workers() -> Clocked:
    """New processes that have built the demo, and so know nothing of the model to be timed."""
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    workers = Clocked(shared_workers().count, folder / "reference")
    os.environ["HETQ_CACHE_DIR"] = str(folder)
    with hetq.open("demo:digits", executor=workers) as demo:
        demo.verify()
        demo.edit({**PLAN, "rules": [{"target": "npu", "modules": ["stem", "reduce"]}]})
        demo.verify()
    wait([workers.submit(time.sleep, 0.2) for _ in range(workers.count)])
    return workers


def measure(name: str, repeats: int) -> dict[str, float]:
    module, example = getattr(models, name)()
    samples = [tuple(t.contiguous() for t in sample) for sample in models.samples(name, 16)]
    program, times = torch.export.export(module, example), defaultdict(list)
    for repeat in range(repeats):
        own, start = copy.deepcopy(program), time.perf_counter()
        edge = stock.edit(own, samples)
        times["stock"].append(time.perf_counter() - start)
        stock.emit_and_run(edge, samples)
        times["stock verified"].append(time.perf_counter() - start)
        del own, edge

        workers, start = warm_workers(), time.perf_counter()
        with hetq.open(program, samples, PLAN, executor=workers) as project:
            project.lower()
            times["first"].append(time.perf_counter() - start)
            if repeat == 0:
                edits(project, BLOCKS[name], workers, times)
        workers.shutdown()
    return {key: median(column) for key, column in times.items()}


def edits(project: hetq.Project, blocks: list[str], workers: Clocked, times: Times) -> None:
    """Cuts each block out to float, then moves it to XNNPACK int8, then to Ethos-U85."""
    for block in blocks:
        project.edit(PLAN)
        project.verify()
        for target in ("float", "cpu2", "npu"):
            # The app probes in the background from the moment that a model opens.
            project.place(target, modules=[block])
            project.predict()
            project.undo()
            workers.reference_seconds()
            start = time.perf_counter()
            project.place(target, modules=[block])
            assert project.predict(wait=False).state == "predicted", "this edit was a cache hit"
            times["predict"].append(time.perf_counter() - start)
            project.lower()
            times[target].append(time.perf_counter() - start)
            result = project.verify()
            times[f"{target} verified"].append(time.perf_counter() - start)
            assert result.accuracy, result.findings[0]
        times["reference"].append(workers.reference_seconds())
        times["npu alone"].append(times["npu verified"][-1] - times["reference"][-1])
        times["samples"].append(result.accuracy.samples)


def cells(times: dict[str, float], baseline: str, *keys: str) -> str:
    def cell(seconds: float) -> str:
        shown = f"{seconds * 1000:.1f} ms" if seconds < 0.02 else f"{seconds:.2f} s"
        return f"{shown} ({times[baseline] / seconds:,.{int(seconds >= 0.02)}f}x)"

    return " | ".join([f"{times[baseline]:.1f} s", *(cell(times[key]) for key in keys)])


def report(found: dict[str, Any]) -> None:
    print("| Model | Stock | First lowering | Predicted | Cut out | To XNNPACK | To Ethos-U |")
    print("|---" + "|--:" * 6 + "|")
    for name, times in found.items():
        print(f"| {name} | {cells(times, 'stock', 'first', 'predict', 'float', 'cpu2', 'npu')} |")
    print("\n| Model | Stock | Cut out | To XNNPACK | To Ethos-U | Less the reference | Samples |")
    print("|---" + "|--:" * 6 + "|")
    for name, times in found.items():
        keys = "float verified", "cpu2 verified", "npu verified", "npu alone"
        print(f"| {name} | {cells(times, 'stock verified', *keys)} | {times['samples']:.0f} |")


SCRATCH = tempfile.TemporaryDirectory()

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BLOCKS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    small = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1)).eval(), (torch.randn(1, 1, 4, 4),)
    stock.emit_and_run(stock.edit(torch.export.export(*small), [small[1]]), [small[1]])
    report({name: measure(name, arguments.repeats) for name in arguments.names})
