"""Whole processes: `hetq build`, cold and again, against a script of the stock flow.

    uv run python benchmarks/builds.py [NAME ...] [--repeats 3]

Both read a .pt2 and 16 samples from files, build for XNNPACK int8, run the samples and write the
.pte. They take turns. Prints a Markdown table of medians.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import models
import torch
from live import BLOCKS, PLAN
from torch.utils._pytree import tree_leaves

_STOCK = """
import sys, torch
sys.path.insert(0, {folder!r})
import stock
samples = torch.load("data.pt")
pte = stock.emit_and_run(stock.edit(torch.export.load("model.pt2"), samples), samples)
open("stock.pte", "wb").write(pte)
"""
_BUILD = "-m hetq build model.pt2 --plan plan.json --data data.pt -o hetq.pte"


class Plain(torch.nn.Module):
    """Returns a tuple, as a .pt2 that returns a class of transformers needs that to load."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tree_leaves(self.module(*inputs)))


def row(name: str, folder: Path, repeats: int) -> str:
    def seconds(arguments: str, cache: str) -> float:
        start, env = time.perf_counter(), os.environ | {"HETQ_CACHE_DIR": cache}
        command = [sys.executable, *arguments.split()]
        subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)
        return time.perf_counter() - start

    module, example = getattr(models, name)()
    torch.export.save(torch.export.export(Plain(module), example), folder / "model.pt2")
    samples = [tuple(t.contiguous().clone() for t in one) for one in models.samples(name, 16)]
    torch.save(samples, folder / "data.pt")
    (folder / "plan.json").write_text(json.dumps(PLAN))
    (folder / "flow.py").write_text(_STOCK.format(folder=str(Path(__file__).parent)))
    rounds = [
        [seconds(command, f"cache{repeat}") for command in ("flow.py", _BUILD, _BUILD)]
        for repeat in range(repeats)
    ]
    theirs, *ours = map(median, zip(*rounds, strict=True))
    cells = " | ".join(f"{own:.2f} s ({theirs / own:.1f}x)" for own in ours)
    return f"| {name} | {theirs:.1f} s | {cells} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BLOCKS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Model | Stock script | Cold build | Nothing changed |\n|---|--:|--:|--:|")
    for model in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(model, Path(scratch), options.repeats), flush=True)
