"""Programs to the neutral graphs that people see."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import repeat
from typing import Any

from hetq.graph.model import Graph, Node, NodeKind, Tensor
from hetq.ir import ops
from hetq.ir.program import Compiled, Program, Ref, Spec, Step, Weight
from hetq.trees import leaves

_ROLES = {"cond": ("true", "false"), "while_loop": ("condition", "body")}


def describe(
    program: Program, user: Graph | None = None, delegates: Mapping[str, int] = {}
) -> Graph:
    """`user` lends its modules and source lines, by origin. `delegates` is by step name."""
    nodes = _nodes(program, user, delegates)
    if user and user.methods:
        methods = {name: node.method for name, node in user.nodes.items()}
        nodes = (replace(node, method=methods.get(node.origin or "", "")) for node in nodes)
    return Graph(nodes)


def _nodes(program: Program, user: Graph | None, delegates: Mapping[str, int]) -> Iterator[Node]:
    for name, value in program.inputs.items():
        yield Node(name, "input", outputs=_tensors(program, name, value), origin=name)
    for step in program.steps:
        node = _node(program, step)
        if user and (origin := user.nodes.get(step.origin or "")):
            node = replace(node, scope=origin.scope, source=origin.source)
        yield replace(node, delegate=delegates[step.name]) if step.name in delegates else node
    for index, output in enumerate(program.outputs):
        if isinstance(output, Ref):
            name = "output" if len(program.outputs) == 1 else f"output_{index}"
            while name in program.values:
                name += "_"
            tensors = _tensors(program, name, program.values[output.name])
            yield Node(name, "output", inputs=(output.name,), outputs=tensors, origin=name)


def _node(program: Program, step: Step) -> Node:
    kind: NodeKind = "op"
    bodies = (replace(body, symbols=program.symbols) for body in step.find(Program))
    if step.base in ops.QDQ:
        kind = "quantize" if step.base in ops.QUANTIZE else "dequantize"
    return Node(
        step.name,
        kind,
        step.op.removeprefix("edge."),
        step.reads,
        _tensors(program, step.name, step.value),
        tuple(t for w in step.find(Weight) for t in _tensors(program, w.name, w.spec)),
        tuple(
            (name, str(value))
            for name, value in step.arguments.items()
            if not any(isinstance(leaf, (Ref, Weight, Program, Compiled)) for leaf in leaves(value))
        ),
        step.scope,
        step.source,
        macs(program, step),
        step.origin,
        step.qparams,
        bodies=tuple(
            zip(_ROLES.get(step.base, repeat("body")), map(describe, bodies), strict=False)
        ),
    )


def _tensors(program: Program, name: str, value: Any) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(
            name,
            str(spec.dtype).removeprefix("torch."),
            tuple(size if isinstance(size, int) else str(size) for size in spec.shape),
            program.nbytes(spec),
        )
        for spec in leaves(value)
        if isinstance(spec, Spec)
    )


def macs(program: Program, step: Step) -> int:
    """Multiply-accumulates of a convolution, matrix product or attention, at the example's size."""

    def shape(index: int) -> list[int]:
        argument = step.args[index]
        spec = argument.spec if isinstance(argument, Weight) else program.values[argument.name]
        return [program.size(size) for size in spec.shape] if spec else [0, 0]

    if step.base == "scaled_dot_product_attention":
        query, key, value = shape(0), shape(1), shape(2)
        return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    if step.base not in ops.HEAVY or not isinstance(step.value, Spec):
        return 0
    if step.base in ops.MATMULS:
        return program.numel(step.value) * shape(1 if step.base == "addmm" else 0)[-1]
    transposed = "transpose" in step.base or step.arguments.get("transposed")
    positions = math.prod(shape(0)) if transposed else program.numel(step.value)
    return positions * math.prod(shape(1)[1:])
