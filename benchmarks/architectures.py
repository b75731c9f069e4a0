"""Takes real architectures through load, draw, random plans, build and verify.

    uv run python benchmarks/architectures.py [NAME ...] [--plans 3] [--seed 0]

Any factory in models.py can be named.
Prints a Markdown table. Exits with 1 if any plan ends in a traceback.
"""

import argparse
import random
import sys
import traceback
from typing import Any

import models

import hetq
from hetq.graph.model import Graph

PRETRAINED = ["resnet18", "vit", "distilbert", "gpt2", "whisper_encoder"]
TARGETS: dict[str, dict[str, Any]] = {
    "u85": {"backend": "ethos-u", "options": {"target": "ethos-u85-256"}},
    "u55": {"backend": "ethos-u", "options": {"target": "ethos-u55-128"}},
    "tosa": {"backend": "tosa"},
    "tosa16": {"backend": "tosa", "quantization": "a16w8"},
    "dynamic": {"backend": "xnnpack", "quantization": "int8-dynamic"},
    "float": {"backend": "xnnpack", "quantization": "none"},
    "cpu": {"backend": "xnnpack"},
}


def random_plan(graph: Graph, rng: random.Random, longest: int = 40) -> dict[str, Any]:
    """XNNPACK int8 or float by default, and one or two runs of ops, cut anywhere, on others."""
    default = rng.choice(["cpu", "float"])
    chosen = rng.sample([name for name in TARGETS if name != default], rng.choice([1, 2]))
    names = [node.name for node in graph.ops]
    rules = []
    for target in chosen:
        start = rng.randrange(len(names))
        rules.append({"target": target, "nodes": names[start : start + rng.randint(1, longest)]})
    targets = {name: TARGETS[name] for name in (default, *chosen)}
    return {"targets": targets, "default": default, "rules": rules}


def outcome(project: hetq.Project) -> str:
    result = project.verify()
    for stage in ("quantized", "edge"):
        project.view(stage)
    for finding in result.findings:
        if finding.severity == "error" or finding.kind == "backend-raised":
            print(f"  {finding.kind}: {finding.message} {finding.detail or ''}", file=sys.stderr)
    if result.accuracy and result.ok:
        return min(result.accuracy.outputs, key=lambda output: output.sqnr_db or 0).summary
    worst = result.findings[0]
    return f"{worst.kind} at `{worst.nodes[0]}`" if worst.nodes else worst.kind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=PRETRAINED)
    parser.add_argument("--plans", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Model | Ops | Targets, default first | Outcome |\n|---|--:|---|---|")
    crashed = False
    for name in arguments.names:
        rng = random.Random(f"{name}{arguments.seed}")
        with hetq.open(getattr(models, name)(), models.samples(name, 8)) as project:
            for _ in range(arguments.plans):
                project.edit(plan := random_plan(project.graph, rng))
                try:
                    text = outcome(project)
                except Exception:
                    traceback.print_exc()
                    text, crashed = "traceback", True
                cells = name, len(project.graph.ops), ", ".join(plan["targets"]), text
                print(f"| {' | '.join(map(str, cells))} |", flush=True)
    sys.exit(crashed)


if __name__ == "__main__":
    main()
