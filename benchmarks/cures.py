"""What rewrites and recoveries add to an edit: CPU time with them, as a share of that without.

    uv run python benchmarks/cures.py [NAME ...]

The two take turns in one warm project. Each block is cut out to float, and then moved to int8.
"""

import argparse
import os
import tempfile
from typing import Any

import models
import psutil
import torch
from live import BLOCKS

import hetq


def plan(cured: bool, block: str | None = None, target: str = "float") -> dict[str, Any]:
    int8 = {"backend": "xnnpack", "options": {"equalize": cured}}
    targets = {"cpu": int8, "cpu2": int8, "float": {"backend": "xnnpack", "quantization": "none"}}
    rules = [{"target": target, "modules": [block]}] if block else []
    return {"targets": targets, "default": "cpu", "rules": rules, "rewrites": cured}


def cpu_seconds() -> float:
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (own, *own.children(recursive=True)))


def row(name: str) -> str:
    def lowered(cured: bool, *edit: str) -> float:
        start = cpu_seconds()
        project.edit(plan(cured, *edit))
        project.lower(fixes=False)
        return cpu_seconds() - start

    program, (first, *blocks) = torch.export.export(*getattr(models, name)()), BLOCKS[name]
    totals = {(target, cured): 0.0 for target in ("float", "cpu2") for cured in (False, True)}
    with hetq.open(program, models.samples(name, 16)) as project:
        for cured in (False, True):
            lowered(cured, first)
        for block in blocks:
            for target, cured in totals:
                totals[target, cured] += lowered(cured, block, target) / len(blocks)
    pairs = ((totals[target, False], totals[target, True]) for target in ("float", "cpu2"))
    return f"| {name} | {' | '.join(f'{a:.2f} → {b:.2f} s ({b / a:.2f}x)' for a, b in pairs)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet18", "distilbert"])
    print("| Model | Cut out | To XNNPACK |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as os.environ["HETQ_CACHE_DIR"]:
        for name in parser.parse_args().names:
            print(row(name), flush=True)
