"""Work that depends on no input is done once, now.

add(x, upsample_bicubic2d(table))  ->  add(x, resized_table)
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from hetq.ir import ops
from hetq.ir.float_model import foldable
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Program, Ref, Spec, Step, Weight
from hetq.ir.tensors import Contents

WHAT = "it depends on no input, so it was computed once, at build time"
_GROWTH = 256 << 10
"""The bytes by which a constant may be larger than the weights that it is made from."""


def folded(program: Program, contents: Contents, integers: bool) -> tuple[Program, list[Step]]:
    """With the steps that are gone. Without `integers`, weights keep their quantize steps."""
    constant = set(_constant(program, ops.DEQUANTIZE if integers else ops.QDQ))
    ends = [
        name
        for name in program.by_name
        if name in constant and isinstance(program.values[name], Spec)
        if name in program.returned or any(u.name not in constant for u in program.users[name])
    ]
    if not ends:
        return program, []
    part = replace(program.extract(constant), inputs={}).returning(map(Ref, ends))
    values = Interpreter(contents).run(part, [])
    weights = {
        n: contents.add(v.contiguous().clone(), n) for n, v in zip(ends, values, strict=True)
    }

    def kept(step: Step) -> Step:
        if step.name in weights:  # it is dropped unless it is returned, which a weight cannot be
            args = (weights[step.name],)
            return replace(step, op="aten.clone.default", args=args, kwargs={}, parameters=())
        return step.mapped(Ref, lambda ref: weights.get(ref.name, ref))

    result = replace(program, steps=tuple(map(kept, program.steps))).returning(program.outputs)
    return result, [step for step in part.steps if step.name not in result.by_name]


def _constant(program: Program, kept: Collection[str]) -> Iterator[str]:
    """Integer weights stay integers, and nothing is folded that would grow the program much."""
    held: dict[str, int] = {}
    for step in program.steps:
        if step.base not in kept and all(name in held for name in step.reads) and foldable(step):
            sources: Any = [weight.spec for weight in step.find(Weight)]
            size = program.nbytes(sources) + sum(held[name] for name in step.reads)
            if program.nbytes(step.value) <= size + _GROWTH:
                held[step.name] = size
                yield step.name
