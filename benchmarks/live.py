"""Times edits in hetq and in the stock flow, side by side. Prints a Markdown table.

    uv run python benchmarks/live.py [NAME ...] [--repeats 3]

Both start from an exported program and 16 samples, in warm processes, and may use every core.
"""

import argparse
import copy
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import wait
from statistics import median
from typing import Any

import models
import stock
import torch

import hetq
from hetq.jobs.pool import Workers, shared_workers

BLOCKS = {
    "resnet18": ["layer2.1", "layer3.0", "layer3.1"],
    "mobilenet_v2": [f"features.{n}" for n in (6, 9, 12)],
    "vit": [f"*.layer*.{n}" for n in (4, 6, 8)],
    "distilbert": [f"*.layer.{n}" for n in (1, 2, 3)],
    "efficientnet": ["features.3.1", "features.4.1", "features.5.1"],
    "whisper_encoder": [f"*layers.{n}" for n in (1, 2)],
}
PLAN = {
    "targets": {
        "cpu": {"backend": "xnnpack"},
        "float": {"backend": "xnnpack", "quantization": "none"},
        "cpu2": {"backend": "xnnpack"},
        "npu": {"backend": "ethos-u"},
    },
    "default": "cpu",
}


def timed(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - start, result


def warm_workers() -> Workers:
    """New processes that have lowered the demo, and so know nothing of the model to be timed."""
    workers = Workers(shared_workers().count)
    os.environ["HETQ_CACHE_DIR"] = tempfile.mkdtemp(dir=SCRATCH.name)
    with hetq.open("demo:digits", executor=workers) as demo:
        demo.lower()
        demo.edit({**PLAN, "rules": [{"target": "npu", "modules": ["stem", "reduce"]}]})
        demo.lower()
    wait([workers.submit(time.sleep, 0.2) for _ in range(workers.count)])
    return workers


def measure(name: str, repeats: int) -> str:
    module, example = getattr(models, name)()
    samples = [tuple(t.contiguous() for t in sample) for sample in models.samples(name, 16)]
    program = torch.export.export(module, example)
    theirs = [timed(stock.edit, copy.deepcopy(program), samples) for _ in range(repeats)]
    baseline = median(t for t, _ in theirs)
    del theirs

    times: dict[str, list[float]] = {key: [] for key in ("first", "predict", "cut", "cpu", "npu")}
    for repeat in range(repeats):
        workers, start = warm_workers(), time.perf_counter()
        with hetq.open(program, samples, PLAN, executor=workers) as project:
            project.lower()
            times["first"].append(time.perf_counter() - start)
            if repeat == 0:
                edits(project, BLOCKS[name], times)
        workers.shutdown()

    cells = [
        f"{median(times[key]) * 1000:.1f} ms" if key == "predict" else f"{median(times[key]):.2f} s"
        for key in times
    ]
    ratios = [baseline / median(column) for column in times.values()]
    row = " | ".join(f"{cell} ({ratio:,.1f}x)" for cell, ratio in zip(cells, ratios, strict=True))
    return f"| {name} | {baseline:.1f} s | {row} |"


def edits(project: hetq.Project, blocks: list[str], times: dict[str, list[float]]) -> None:
    """Cuts each block out to float, then moves it to XNNPACK int8, then to Ethos-U85."""
    for block in blocks:
        for target, key in (("float", "cut"), ("cpu2", "cpu"), ("npu", "npu")):
            # The app probes in the background from the moment that a model opens.
            project.place(target, modules=[block])
            project.predict()
            project.undo()
            start = time.perf_counter()
            project.place(target, modules=[block])
            assert project.predict(wait=False).state == "predicted", "this edit was a cache hit"
            times["predict"].append(time.perf_counter() - start)
            project.lower()
            times[key].append(time.perf_counter() - start)
        project.edit(PLAN)


SCRATCH = tempfile.TemporaryDirectory()

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BLOCKS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    small = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1)).eval(), (torch.randn(1, 1, 4, 4),)
    stock.edit(torch.export.export(*small), [small[1]])
    print("| Model | Stock | First lowering | Predicted | Cut out | To XNNPACK | To Ethos-U |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in arguments.names:
        print(measure(name, arguments.repeats), flush=True)
