"""Linear layers that read one tensor stand together, before anything that reads one of them.

    gate(x); silu(gate); up(x)  ->  gate(x); up(x); silu(gate)

Quantized at run time, they share steps and so are taken as one group. A partitioner that merges
groups in the graph's order starts a new delegate at an op that stands among them.
"""

from collections import defaultdict
from dataclasses import replace

from hetq.ir import ops
from hetq.ir.program import Program, Step


def together(region: Program) -> Program:
    families: dict[str, list[Step]] = defaultdict(list)
    for step in region.steps:
        source = region.by_name.get(step.reads[0]) if step.base == "linear" and step.reads else None
        if source and source.base in ops.DEQUANTIZE and source.qparams and source.qparams.dynamic:
            needs = [region.by_name.get(name) for name in step.reads[1:]]
            if all(each and not each.reads for each in needs):  # its weights
                families[source.reads[0]] += [source, *filter(None, needs), step]
    firsts = {next(s.name for s in each if s.base == "linear"): each for each in families.values()}
    order = {s.name: s for step in region.steps for s in firsts.get(step.name, [step])}
    return replace(region, steps=tuple(order.values()))
