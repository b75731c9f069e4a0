"""What `hetq auto` finds, and what finding it takes. Prints Markdown tables.

uv run python benchmarks/auto.py plans [NAME[:FLOOR] ...]
uv run python benchmarks/auto.py search [--repeats 3]
"""

import argparse
import copy
from statistics import median
from typing import Any

import models
import stock
import torch
from executorch.runtime import Runtime
from live import run_times, timed, warm_workers

import hetq
from hetq.analysis.sqnr import Power
from hetq.upstream.etdump import use_one_thread

FLOORS = {"resnet18": 36, "vit": 28, "distilbert": 25, "whisper_encoder": 25}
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


def opened(name: str, seed: int = 0) -> list[tuple[torch.Tensor, ...]]:
    return [tuple(t.contiguous() for t in sample) for sample in models.samples(name, 16, seed)]


def sqnr(pte: bytes, module: Any, samples: list[tuple[torch.Tensor, ...]]) -> float:
    """Of the worst output, by the runtime and the eager model alone."""
    program = Runtime.get().load_program(pte)
    powers = []
    for sample in samples:
        with torch.no_grad():
            wanted = torch.utils._pytree.tree_leaves(module(*sample))
        got = program.load_method("forward").execute(sample)
        powers.append([Power.between(a, b) for a, b in zip(wanted, got, strict=True)])
    return min(sum(column, Power()).db for column in zip(*powers, strict=True))


def plans(name: str, floor: float) -> None:
    module, example = getattr(models, name)()
    program, samples, unseen = torch.export.export(module, example), opened(name), opened(name, 1)
    with hetq.open(program, samples, {"targets": CPU, "default": "int8"}, eval_data=unseen) as p:
        seconds, found = timed(lambda: p.auto(min_sqnr_db=floor))
        ptes = {"found": found.result.pte}
        ptes |= {t: p.try_plan({"targets": CPU, "default": t}).pte for t in CPU}
    ptes["stock"] = stock.edit(copy.deepcopy(program), samples).to_executorch().buffer
    built = {key: pte for key, pte in ptes.items() if pte}
    times = dict(zip(built, run_times(list(built.values()), samples[0]), strict=True))
    db = {key: sqnr(pte, module, unseen) for key, pte in built.items()}
    cells = [f"{times[k] * 1e3:.1f} ms, {db[k]:.1f} dB" if k in db else "not built" for k in ptes]
    best = min(times[key] for key in built if key != "found" and db[key] >= floor)
    print(
        f"| {name} | {floor:g} dB | {' | '.join(cells)} | {best / times['found']:.2f}x "
        f"| {seconds:.0f} s |",
        flush=True,
    )


def search(repeats: int) -> None:
    """From an empty cache, in warm processes, as the stock edit is."""
    module, example = models.resnet18()
    program, samples = torch.export.export(module, example), opened("resnet18")
    edits = [timed(stock.edit, copy.deepcopy(program), samples)[0] for _ in range(repeats + 1)]
    edit = median(edits[1:])
    print(f"A stock edit takes {edit:.1f} s.\n\n| Targets | Search | In stock edits |\n|---|--:|--:|")
    for plan in ({"targets": CPU, "default": "int8"}, WITH_NPU):
        times = []
        for _ in range(repeats):
            workers = warm_workers()
            with hetq.open(program, samples, plan, executor=workers) as project:
                seconds, found = timed(lambda p=project: p.auto(min_sqnr_db=FLOORS["resnet18"]))
            workers.shutdown()
            assert found.met
            times.append(seconds)
        names = ", ".join(plan["targets"])
        print(f"| {names} | {median(times):.1f} s | {median(times) / edit:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["plans", "search"])
    parser.add_argument("names", nargs="*", default=list(FLOORS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.part == "search":
        search(arguments.repeats)
    else:
        use_one_thread()
        print(f"| Model | Floor | Found | {' | '.join(CPU)} | Stock | Speed-up | Search |")
        print("|---|" + "--:|" * 8)
        for name, _, floor in (given.partition(":") for given in arguments.names):
            plans(name, float(floor or FLOORS[name]))
