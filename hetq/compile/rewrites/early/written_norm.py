"""An RMS norm that is written out becomes one op, since 16 bits may not hold its squares.

x * rsqrt(mean(x ** 2, -1) + eps)  ->  rms_norm(x, ones, eps)
"""

from collections.abc import Collection
from dataclasses import replace

import torch

from hetq.calibrate.guards.ranges import rms_norm_of, written_out_norms
from hetq.ir.program import Program, Ref
from hetq.ir.tensors import Contents

WHAT = "it and the steps before it are written as one RMS norm"


def joined(
    region: Program, contents: Contents, wide: Collection[str]
) -> tuple[Program, dict[str, str]]:
    """`wide` has the steps that get 16 bits. With what each of the user's ops became."""
    norms = {}
    for chain in written_out_norms(region):
        inner = {step.name for step in chain[:4]}
        if (eps := rms_norm_of(chain)) is None or not inner.isdisjoint(region.returned):
            continue
        last, width = chain[4], chain[4].value.shape[-1]
        if all(step.name in wide for step in chain[:5]):
            args = Ref(chain[0].reads[0]), [width], contents.add(torch.ones(width), "ones"), eps
            named = "input", "normalized_shape", "weight", "eps"
            norms[last.name] = replace(
                last, op="aten.rms_norm.default", args=args, kwargs={}, parameters=named
            )
    if not norms:
        return region, {}
    steps = tuple(norms.get(step.name, step) for step in region.steps)
    became = {step.origin or "": WHAT for step in norms.values()}
    return replace(region, steps=steps).returning(region.outputs), became
