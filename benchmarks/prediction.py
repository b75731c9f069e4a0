"""How often the predicted target of an op is the confirmed one, over random plans.

uv run python benchmarks/prediction.py [NAME ...] [--plans 6]
"""

import argparse
import os
import random
import sys
import tempfile

import models
from architectures import random_plan

import hetq

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["resnet18", "mobilenet_v2", "vit", "distilbert", "efficientnet", "unet"]
    parser.add_argument("names", nargs="*", default=default)
    parser.add_argument("--plans", type=int, default=6)
    arguments = parser.parse_args()
    print("| Model | All ops | Ops that the plan moves |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as os.environ["HETQ_CACHE_DIR"]:
        for name in arguments.names:
            rng, verdicts = random.Random(name), []
            with hetq.open(getattr(models, name)(), models.samples(name, 2)) as project:
                for _ in range(arguments.plans):
                    project.edit(random_plan(project.graph, rng, longest=25))
                    predicted, confirmed = project.predict(), project.lower()
                    for node in confirmed.nodes.values():
                        right = predicted.nodes[node.name].actual == node.actual
                        verdicts.append((right, node.requested != project.plan.default))
                        if not right:
                            print(f"  {node.name}: {node.actual}. {node.reason}", file=sys.stderr)
            groups = [right for right, _ in verdicts], [right for right, moved in verdicts if moved]
            cells = (f"{sum(group) / len(group):.1%} of {len(group):,}" for group in groups)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
