"""hetq's program beside the stock flow's, on XNNPACK int8: run time, size and accuracy.

    uv run python benchmarks/programs.py [NAME ...] [--keep FOLDER] [--profile]

Both calibrate on 8 samples and are judged on 4 others. They run in turns on one thread, and each
time is the least CPU time of 15 calls, or of as many as fit in 4 seconds. Prints a Markdown table.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import models
import stock
import torch
from torch.utils._pytree import tree_leaves

import hetq
from hetq.upstream.etdump import use_one_thread
from hetq.upstream.runtime import load

PLAN = {"targets": {"cpu": {"backend": "xnnpack"}}, "default": "cpu"}
TUNED_ON = ["resnet18", "vit", "distilbert", "whisper_encoder", "dinov2", "t5_encoder"]
UNSEEN = ["resnet50", "minilm", "wav2vec2", "deit_tiny", "mobilenet_small", "mpnet"]
Run = Callable[[Sequence[Any]], Sequence[Any]]


def sqnr(run: Run, module: Any, samples: Sequence[Any]) -> float:
    with torch.no_grad():
        wanted = torch.cat([tree_leaves(module(*sample))[0] for sample in samples]).double()
    got = torch.cat([run(sample)[0] for sample in samples]).double()
    return 10 * torch.log10(wanted.square().sum() / (wanted - got).square().sum()).item()


def seconds(runs: Sequence[Run], sample: Any) -> list[float]:
    def once(run: Run) -> float:
        start = time.thread_time()
        run(sample)
        return time.thread_time() - start

    rounds: list[list[float]] = []
    while len(rounds) < 15 or sum(map(sum, rounds)) < 4:
        rounds.append(list(map(once, runs)))
    return list(map(min, zip(*rounds, strict=True)))


def profile(project: hetq.Project) -> None:
    spent: Counter[str] = Counter()
    for span in project.costs().spans:
        ops = {project.graph.nodes[name].op for name in span.nodes}
        spent[" ".join(sorted(ops)) if span.kind == "portable" else span.kind] += span.host.seconds
    print("\n".join(f"  {1e3 * time:.1f} ms: {what}" for what, time in spent.most_common(8)))


def row(name: str, folder: Path, profiled: bool) -> str:
    module, example = getattr(models, name)()
    program = torch.export.export(module, example)
    calibration, unseen = models.samples(name, 8), models.samples(name, 4, seed=1)
    with hetq.open(program, calibration, PLAN | {"require": {"min_sqnr_db": 0}}) as project:
        result = project.verify()
        assert result.pte, result.findings[0]
        if profiled:
            profile(project)
    if not (kept := folder / f"{name}.pte").exists():
        kept.write_bytes(stock.edit(program, calibration).to_executorch().buffer)
    ptes = kept.read_bytes(), result.pte
    runs = list(map(load, ptes))
    theirs, ours = seconds(runs, unseen[0])
    cells = (
        name,
        f"{1e3 * theirs:.1f} → {1e3 * ours:.1f} ms",
        f"{theirs / ours:.2f}x",
        " → ".join(f"{len(pte) / 1e6:.2f}" for pte in ptes) + " MB",
        " → ".join(f"{sqnr(run, module, unseen):.1f}" for run in runs) + " dB",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=TUNED_ON + UNSEEN)
    parser.add_argument("--keep", type=Path, help="keep the stock programs here, for a later run")
    parser.add_argument("--profile", action="store_true", help="show where hetq's time goes")
    arguments = parser.parse_args()
    use_one_thread()
    torch.set_num_threads(1)
    print("| Model | Time, stock → hetq | Faster | Size | SQNR |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names:
            print(row(name, arguments.keep or Path(scratch), arguments.profile), flush=True)


if __name__ == "__main__":
    main()
