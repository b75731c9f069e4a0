"""hetq's attention as ExecuTorch's fused kernels, with the caches as state. This runs in a worker.

cached_attention(q, k, v, position, slot=3)
  ->  update_cache(k, keys_3, start); update_cache(v, values_3, start)
      custom_sdpa(q, keys_3, values_3, start)
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from hetq.ir.language import ATTENTION
from hetq.ir.program import Program, Ref, Spec, Step, Weight
from hetq.ir.tensors import Contents
from hetq.upstream.runtime import load_language_kernels


def fused(program: Program, contents: Contents) -> tuple[Program, dict[str, Weight], set[str]]:
    """With the caches, which are its first inputs, and those of them that need no first value."""
    caches: dict[str, Weight] = {}
    blank: set[str] = set()
    starts: dict[Ref, Ref] = {}

    def kernels(step: Step) -> Iterator[Step]:
        given, (query, key, value, position) = step.arguments, step.args[:4]

        def call(name: str, op: str, *args: object) -> Step:
            return replace(step, name=name, op=op, args=args, kwargs={}, parameters=())

        if position not in starts:
            starts[position] = Ref(f"{step.name}_start")
            start = call(starts[position].name, "aten._local_scalar_dense.default", position)
            yield replace(start, value=None)
        held = []
        for role, new in (("keys", key), ("values", value)):
            shape = (
                1,
                given["context"],
                *(new.spec if isinstance(new, Weight) else program.values[new.name]).shape[2:],
            )
            name = f"{role}_{given['slot']}"
            caches[name] = Weight(name, name, Spec(torch.float32, shape))
            contents.added[name] = torch.zeros(shape)
            held.append(Ref(name))
            op = "edge.llama.update_cache.default"
            yield call(f"{step.name}_{role}", op, new, held[-1], starts[position])
        # Under a mask the kernel reads the whole cache, and else only what has been written.
        if causal := given.get("mask") is None:
            blank.update(ref.name for ref in held)
        operands = query, *held, starts[position], given.get("mask"), 0.0, causal, given["scale"]
        yield call(step.name, "edge.llama.custom_sdpa.default", *operands)

    steps = [new for s in program.steps for new in (kernels(s) if s.base == ATTENTION else [s])]
    if not caches:
        return program, caches, blank
    load_language_kernels()
    inputs = {name: weight.spec for name, weight in caches.items()} | dict(program.inputs)
    return replace(program, inputs=inputs, steps=tuple(steps)), caches, blank
