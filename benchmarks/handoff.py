"""Integer against float hand-off between two XNNPACK int8 targets, on ExecuTorch's runtime.

uv run python benchmarks/handoff.py
"""

import models
from programs import seconds

import hetq
from hetq.upstream.etdump import use_one_thread
from hetq.upstream.runtime import load

PLAN = {
    "targets": {"one": {"backend": "xnnpack"}, "two": {"backend": "xnnpack"}},
    "default": "one",
    "rules": [{"target": "two", "modules": ["layer*.0"]}],
}

if __name__ == "__main__":
    samples, results = models.samples("resnet18", 16), {}
    with hetq.open(models.resnet18(), samples) as project:
        for handoff in ("auto", "float"):
            project.edit({**PLAN, "handoff": handoff})
            results[handoff] = project.verify()
    use_one_thread()
    times = seconds([load(result.pte) for result in results.values()], samples[0])
    print("| `handoff` | Boundaries | Bytes | Run time | SQNR |\n|---|--:|--:|--:|--:|")
    for (handoff, result), time in zip(results.items(), times, strict=True):
        traffic = sum(boundary.nbytes for boundary in result.boundaries)
        print(
            f"| `{handoff}` | {len(result.boundaries)} | {traffic:,} | {time * 1000:.2f} ms "
            f"| {result.accuracy.sqnr_db:.1f} dB |"
        )
