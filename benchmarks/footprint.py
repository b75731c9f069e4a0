"""Peak memory, growth with depth, and start-up time.

uv run python benchmarks/footprint.py [memory] [depth] [startup]
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

PLAN = {
    "targets": {"cpu": {"backend": "xnnpack"}, "f": {"backend": "xnnpack", "quantization": "none"}},
    "default": "cpu",
}


def peak_pss(*arguments: str) -> float:
    """Gigabytes, over this script run with these arguments and all of its children."""
    child, peak = psutil.Popen([sys.executable, __file__, *arguments]), 0
    while child.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [child, *child.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in family))
        time.sleep(0.1)
    assert child.returncode == 0
    return peak / 1e9


def lower_vit(flow: str, count: int) -> None:
    import models
    import torch

    program = torch.export.export(*models.vit())
    if flow == "stock":
        import stock

        stock.edit(program, models.samples("vit", count))
        return
    import itertools

    import hetq

    with hetq.open(program, itertools.islice(models.SOURCES["vit"](0), count), PLAN) as project:
        project.lower()


def memory() -> None:
    print("| ViT-B/16, first lowering | Peak PSS |\n|---|--:|")
    for flow, count in (("stock", 16), ("hetq", 16), ("hetq", 160)):
        print(f"| {flow}, {count} samples | {peak_pss('lower', flow, str(count)):.2f} GB |")


def depth() -> None:
    import models

    import hetq
    from hetq.jobs.pool import Workers

    # One region goes to one worker. With a second, it might go to one that has not lowered yet.
    workers = Workers(1)
    print("| Layers | Ops | First lowering | Predicted |\n|--:|--:|--:|--:|")
    for layers in (1, 14, 140):
        with hetq.open(models.deep_transformer(layers), plan=PLAN, executor=workers) as project:
            start = time.perf_counter()
            project.lower()
            first, predictions = time.perf_counter() - start, []
            project.place("f", ops=["linear"])
            project.predict()
            names = [node.name for node in project.graph.ops]
            for fifth in range(5):
                project.undo()
                start = time.perf_counter()
                project.place_selection("f", names[fifth * len(names) // 5 :][:24])
                project.predict(wait=False)
                predictions.append(time.perf_counter() - start)
            if layers > 1:  # the first only warms the workers
                cells = (
                    layers,
                    f"{len(names):,}",
                    f"{first:.1f} s",
                    f"{median(predictions) * 1e3:.0f} ms",
                )
                print(f"| {' | '.join(map(str, cells))} |")
    workers.shutdown()


def startup() -> None:
    print("| Command | Median of 9 |\n|---|--:|")
    plan = Path(os.environ["HETQ_CACHE_DIR"], "plan.json")
    plan.write_text('{"targets": {"a": {"backend": "xnpack"}}, "default": "a"}')
    commands = {
        "`hetq --help`": ["--help"],
        "A plan's error": ["check", "m.pt2", "--plan", str(plan)],
    }
    for label, arguments in commands.items():
        times = []
        for _ in range(9):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "hetq", *arguments], capture_output=True)
            times.append(time.perf_counter() - start)
        print(f"| {label} | {median(times):.2f} s |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["HETQ_CACHE_DIR"]:
        if sys.argv[1:2] == ["lower"]:
            lower_vit(sys.argv[2], int(sys.argv[3]))
        else:
            for part in (memory, depth, startup):
                if part.__name__ in (sys.argv[1:] or [part.__name__]):
                    part()
                    print(flush=True)
