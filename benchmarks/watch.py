"""What watching adds to a script's time: `python SCRIPT` against `hetq watch --report R SCRIPT`.

    uv run benchmarks/watch.py resnet18 vit tests/watching/scripts/arm.py

A name is a model in `models.py`, which goes through XNNPACK's stock flow. The two take turns. The
watched time runs until the report is written, so it has the running of the program in it.
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hetq

_STOCK = """
import sys, torch
sys.path.insert(0, {folder!r})
import models, stock
program = torch.export.export(*models.{name}())
with open("model.pte", "wb") as file:
    stock.edit(program, models.samples({name!r}, 8)).to_executorch().write_to_file(file)
"""


def seconds(command: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(Path(hetq.__file__).parent, quiet=1)
    watch = [sys.executable, "-m", "hetq", "watch", "--report", "report.json"]
    print("| Script | Alone, s | Watched, s | Added | Range |")
    for name in options.scripts:
        with tempfile.TemporaryDirectory() as folder:
            script = Path(name).resolve()
            if script.suffix != ".py":
                script = Path(folder, "flow.py")
                script.write_text(_STOCK.format(folder=str(Path(__file__).parent), name=name))
            pairs = [
                [seconds([*way, str(script)], folder) for way in ([sys.executable], watch)]
                for _ in range(options.runs)
            ]
            report = json.loads(Path(folder, "report.json").read_text())
        assert report["accuracy"], report["findings"]
        alone, watched = (statistics.median(each) for each in zip(*pairs, strict=True))
        added = sorted(b / a - 1 for a, b in pairs)
        spread = f"{statistics.median(added):+.0%} | {added[0]:+.0%} to {added[-1]:+.0%}"
        print(f"| {Path(name).name} | {alone:.1f} | {watched:.1f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
