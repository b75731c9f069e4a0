"""Times dragging a block of ResNet-18 onto Hexagon, against Qualcomm's flow on the whole model.

    uv run --extra qnn python benchmarks/qnn.py [--repeats 3]

Both start from an exported program and 16 samples, in warm processes. Each drag starts from the
whole model on XNNPACK, so it includes lowering what is left on either side of the block.
"""

import argparse
import copy
import logging
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

import models
import psutil
import qnn_stock
import torch
from torch.export import ExportedProgram

import hetq
from hetq.backends.qnn import libraries

BLOCKS = [f"layer{layer}.{block}" for layer in (1, 2, 3, 4) for block in (0, 1)]
PLAN = {"targets": {"cpu": {"backend": "xnnpack"}, "npu": {"backend": "qnn"}}, "default": "cpu"}
Samples = Sequence[tuple[Any, ...]]


class Seconds(NamedTuple):
    wall: float
    cpu: float
    """Of this process and its workers."""


def now() -> Seconds:
    family = [own := psutil.Process(), *own.children(recursive=True)]
    return Seconds(time.perf_counter(), sum(sum(each.cpu_times()[:4]) for each in family))


def timed(call: Callable[..., Any], *args: Any) -> tuple[Seconds, Any]:
    start, result, end = now(), call(*args), now()
    return Seconds(end.wall - start.wall, end.cpu - start.cpu), result


def middle(times: Sequence[Seconds]) -> Seconds:
    return Seconds(*map(median, zip(*times, strict=True)))


def stock(program: ExportedProgram, samples: Samples) -> tuple[Seconds, Seconds]:
    """The whole flow, and its last call alone."""
    with libraries.keeping_mkldnn():
        first, module = timed(qnn_stock.quantized, copy.deepcopy(program), samples)
        second, _ = timed(qnn_stock.lowered, module, samples[0])
    return Seconds(first.wall + second.wall, first.cpu + second.cpu), second


def drags(program: ExportedProgram, samples: Samples) -> dict[str, Seconds]:
    def drag(block: str) -> Any:
        project.place("npu", modules=[block])
        return project.lower()

    times = {}
    with hetq.open(program, samples, PLAN) as project:
        project.lower()
        for block in BLOCKS:
            times[block], result = timed(drag, block)
            assert [each.target for each in result.delegates] == ["cpu", "npu", "cpu"]
            project.undo()
    return times


def warm_up() -> None:
    small = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1)).eval(), (torch.randn(1, 1, 4, 4),)
    stock(torch.export.export(*small), [small[1]])
    for target in PLAN["targets"]:
        with hetq.open(small, [small[1]], {**PLAN, "default": target}) as project:
            project.lower()


def main(repeats: int) -> None:
    libraries.load()
    warm_up()
    program, samples = torch.export.export(*models.resnet18()), models.samples("resnet18", 16)
    theirs = [stock(program, samples) for _ in range(repeats)]
    whole, last = (middle(column) for column in zip(*theirs, strict=True))
    ours = drags(program, samples)
    ours["median"] = middle(list(ours.values()))
    print("| What | Wall | CPU | Sooner, by wall | By CPU |\n|---|--:|--:|--:|--:|")
    print(f"| Qualcomm's flow | {whole.wall:.1f} s | {whole.cpu:.1f} s | | |")
    print(f"| Its lowering call alone | {last.wall:.1f} s | {last.cpu:.1f} s | | |")
    for name, (wall, cpu) in ours.items():
        ratios = f"{whole.wall / wall:.1f}x | {whole.cpu / cpu:.1f}x"
        print(f"| Drag, {name} | {wall:.2f} s | {cpu:.2f} s | {ratios} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="of Qualcomm's flow")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as os.environ["HETQ_CACHE_DIR"]:
        main(parser.parse_args().repeats)
