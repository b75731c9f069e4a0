"""What `hetq auto` finds, and what finding it takes. Prints Markdown tables.

uv run python benchmarks/auto.py plans [NAME ...]
uv run python benchmarks/auto.py search [--repeats 3]
uv run python benchmarks/auto.py exhaustive [--repeats 3]
"""

import argparse
import copy
import itertools
import math
import time
from collections.abc import Callable
from statistics import mean, median
from typing import Any

import models
import stock
import torch
from executorch.runtime import Runtime
from live import warm_workers
from programs import seconds as least_seconds
from torch import nn

import hetq
from hetq.run.sqnr import Power
from hetq.upstream.etdump import use_one_thread
from hetq.upstream.runtime import load

FLOORS = {
    "resnet18": (36, 44),
    "vit": (30, 35),
    "distilbert": (28, 32),
    "whisper_encoder": (25, 32),
}
FOUND: list[str] = []
CPU = {
    "int8": {"backend": "xnnpack"},
    "dynamic": {"backend": "xnnpack", "quantization": "int8-dynamic"},
    "float": {"backend": "xnnpack", "quantization": "none"},
}
WITH_NPU = {
    "targets": {"npu": {"backend": "ethos-u"}, "int8": CPU["int8"], "float": CPU["float"]},
    "default": "int8",
    "device": {"cpu_times_host": 20, "transfers": {}},
}


FIGURED: dict[str, Any] = {
    "targets": {
        "npu": {"backend": "tosa", "speed": {"gmacs_per_s": 16, "gb_per_s": 4, "call_us": 30}},
        "int8": CPU["int8"] | {"speed": {"gmacs_per_s": 6, "gb_per_s": 4, "call_us": 2}},
        "float": CPU["float"],
    },
    "default": "int8",
    "device": {
        "cpu": {"gmacs_per_s": 2, "gb_per_s": 2, "call_us": 2},
        "transfers": {"gb_per_s": 0.5, "call_us": 5},
    },
}


def timed(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call(*args)
    return time.perf_counter() - start, result


def opened(name: str, seed: int = 0) -> list[tuple[torch.Tensor, ...]]:
    return [tuple(t.contiguous() for t in sample) for sample in models.samples(name, 16, seed)]


def sqnrs(ptes: dict[Any, Any], module: Any, samples: list[Any]) -> dict[Any, float]:
    """Of the worst output, by the runtime and the eager model alone."""
    with torch.no_grad():
        wanted = [torch.utils._pytree.tree_leaves(module(*sample)) for sample in samples]
    found = {}
    for key, pte in ptes.items():
        program = Runtime.get().load_program(pte)
        got = (program.load_method("forward").execute(sample) for sample in samples)
        powers = [list(map(Power.between, *pair)) for pair in zip(wanted, got, strict=True)]
        found[key] = min(sum(column, Power()).db for column in zip(*powers, strict=True))
    return found


def plans(name: str) -> None:
    module, example = getattr(models, name)()
    program, samples, unseen = torch.export.export(module, example), opened(name), opened(name, 1)
    ptes: dict[Any, bytes | None] = {}
    searches = {}
    with hetq.open(program, samples, {"targets": CPU, "default": "int8"}, eval_data=unseen) as p:
        for floor in FLOORS[name]:
            searches[floor], found = timed(lambda floor=floor: p.auto(min_sqnr_db=floor))
            ptes[floor] = found.result.pte
        ptes |= {t: p.try_plan({"targets": CPU, "default": t}).pte for t in CPU}
    ptes["stock"] = stock.edit(copy.deepcopy(program), samples).to_executorch().buffer
    times = dict(zip(ptes, least_seconds(list(map(load, ptes.values())), samples[0]), strict=True))
    db = sqnrs(ptes, module, unseen)
    cells = {key: f"{times[key] * 1e3:.1f} ms, {db[key]:.1f} dB" for key in ptes}
    print(f"| {name} | {' | '.join(cells[key] for key in (*CPU, 'stock'))} |", flush=True)
    for floor, seconds in searches.items():
        best = min((key for key in (*CPU, "stock") if db[key] >= floor), key=times.__getitem__)
        gain = f"{times[best] / times[floor]:.2f}x {best}"
        FOUND.append(f"| {name} | {floor} dB | {cells[floor]} | {gain} | {seconds:.0f} s |")


def search(repeats: int) -> None:
    """From an empty cache, in warm processes, as the stock edit is."""
    module, example = models.resnet18()
    program, samples = torch.export.export(module, example), opened("resnet18")
    edits = [timed(stock.edit, copy.deepcopy(program), samples)[0] for _ in range(repeats + 1)]
    edit = median(edits[1:])
    print(
        f"A stock edit takes {edit:.1f} s.\n\n| Targets | Search | In stock edits |\n|---|--:|--:|"
    )
    for plan in ({"targets": CPU, "default": "int8"}, WITH_NPU):
        times = []
        for _ in range(repeats):
            workers = warm_workers()
            with hetq.open(program, samples, plan, executor=workers) as project:
                seconds, found = timed(lambda p=project: p.auto(min_sqnr_db=FLOORS["resnet18"][0]))
            workers.shutdown()
            assert found.met
            times.append(seconds)
        names = ", ".join(plan["targets"])
        print(f"| {names} | {median(times):.1f} s | {median(times) / edit:.1f} |", flush=True)


def small(seed: int) -> tuple[Any, tuple[torch.Tensor]]:
    """Five layers of random widths, some with outlying weights. Odd seeds have a skip."""
    torch.manual_seed(seed)
    widths = [8, *(8 * torch.randint(1, 7, (4,))).tolist(), 8]
    widths[3] = widths[1]
    layers = [nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(widths)]
    for layer in layers:
        layer.weight.data[0] *= 1 + 8 * torch.rand(()) ** 3

    class Small(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.ModuleList(nn.Sequential(layer, nn.ReLU()) for layer in layers)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            first = self.layers[0](x)
            x = self.layers[2](self.layers[1](first))
            return self.layers[4](self.layers[3](x + first if seed % 2 else x))

    return torch.export.export(Small().eval(), example := (torch.randn(1, 8, 12, 12),)), example


def exhaustive(seeds: int) -> None:
    """Every placement of the blocks is really built. Costs are from the plan's figures."""
    print("| Graph | Placements | Floors | Over the best: mean | Worst |\n|---|--:|--:|--:|--:|")
    for seed in range(seeds):
        program, example = small(seed)
        samples = [(torch.randn_like(example[0]),) for _ in range(6)]
        with hetq.open(program, samples, FIGURED) as project:
            blocks, table = project.sensitivity().blocks, []
            for targets in itertools.product(FIGURED["targets"], repeat=len(blocks)):
                pairs = zip(targets, blocks, strict=True)
                plan = FIGURED | {"rules": [{"target": t, "nodes": b.nodes} for t, b in pairs]}
                accuracy = project.try_plan(plan).accuracy
                table.append((accuracy.sqnr_db, project.costs(plan).device.seconds))
            lowest = math.ceil(min(db for db, _ in table))
            excess = []
            for floor in range(lowest, lowest + 16, 2):
                found = project.auto(min_sqnr_db=floor)
                assert found.met
                best = min(seconds for db, seconds in table if db >= floor)
                excess.append(found.costs.device.seconds / best - 1)
        figures = f"{len(table)} | {len(excess)} | {mean(excess):.1%} | {max(excess):.1%}"
        print(f"| {seed} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["plans", "search", "exhaustive"])
    parser.add_argument("names", nargs="*", default=list(FLOORS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.part == "search":
        search(arguments.repeats)
    elif arguments.part == "exhaustive":
        exhaustive(arguments.repeats)
    else:
        use_one_thread()
        print(f"| Model | {' | '.join(CPU)} | Stock |\n|---|--:|--:|--:|--:|")
        for name in arguments.names:
            plans(name)
        print("\n| Model | Floor | Found | Against the best baseline that meets it | Search |")
        print("|---|--:|--:|--:|--:|", *FOUND, sep="\n")
