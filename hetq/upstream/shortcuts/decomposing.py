"""Reaching the Edge dialect traces the whole graph three times, mostly to leave it as it is.

A region's graph is functional already, so each op decomposes by itself. Here upstream traces only
one of each kind of op that could change, and the results are pasted in and remembered.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from executorch.exir.program import _program
from torch import fx
from torch._export.utils import _is_cia_op, _is_preservable_cia_op
from torch.export import ExportedProgram
from torch.fx.traceback import NodeSource, NodeSourceAction

from hetq.ir import ops
from hetq.ir.capture import Capture
from hetq.ir.materialize import Materializer
from hetq.ir.program import GETITEM, Program, Ref, Step, Weight
from hetq.ir.tensors import Contents
from hetq.trees import leaves, map_leaves
from hetq.upstream import inference
from hetq.upstream.patching import wrapped

aten = torch.ops.aten
_REWRITTEN_BY_TRACING = {aten.detach.default, aten.alias.default, aten.lift_fresh_copy.default}
_recipes: dict[Hashable, Program | None] = {}
"""What an op becomes. None if that takes more than pasting, as when it brings a constant."""


def _decompose(
    original: Callable[..., Any], program: ExportedProgram, table: Any
) -> ExportedProgram:
    graph, table = program.graph, dict(table)
    calls = [
        node
        for node in graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
    ]
    keys = {
        node: inference.signature(node.target, *_values((node.args, node.kwargs))) for node in calls
    }
    if not all(keys.values()):
        return original(program, table)
    which = hash(frozenset(table))
    changing = {node: (which, keys[node]) for node in calls if _may_change(node.target, table)}
    if new := {key: node for node, key in changing.items() if key not in _recipes}:
        _recipes.update(
            zip(new, _trace(list(new.values()), lambda p: original(p, table)), strict=True)
        )
    if not all(_recipes[key] for key in changing.values()):
        return original(program, table)

    for node in graph.nodes:
        if node.target is operator.getitem:
            node.meta["from_node"] = node.args[0].meta["from_node"]
        elif node.op == "call_function" and "from_node" not in node.meta:
            node.meta["from_node"] = [NodeSource(node, "decompose", NodeSourceAction.CREATE)]
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        for node, key in changing.items():
            _paste(graph, node, _recipes[key])
    graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program


def _values(tree: Any) -> Any:
    return map_leaves(tree, fx.Node, lambda node: node.meta.get("val"))


def _may_change(op: Any, table: dict[Any, Any]) -> bool:
    return (
        op in table
        or op in _REWRITTEN_BY_TRACING
        or (_is_cia_op(op) and not _is_preservable_cia_op(op))
    )


def _operands(node: fx.Node) -> list[fx.Node]:
    return [leaf for leaf in leaves((node.args, node.kwargs)) if isinstance(leaf, fx.Node)]


def _trace(
    nodes: list[fx.Node], decompose: Callable[[ExportedProgram], ExportedProgram]
) -> list[Program | None]:
    """Decomposes these ops side by side, each on inputs of its own."""
    inputs: dict[str, Any] = {}
    steps, outputs, ends = [], list[Ref](), []

    def operand(node: fx.Node) -> Ref:
        inputs[name := f"operand_{len(inputs)}"] = node.meta["val"]
        return Ref(name)

    for number, node in enumerate(nodes):
        args, kwargs = map_leaves((node.args, node.kwargs), fx.Node, operand)
        steps.append(Step(name := f"op_{number}", ops.name_of(node.target), args, kwargs, None))
        value = node.meta["val"]
        if isinstance(value, (tuple, list)):
            steps += [
                Step(f"{name}_{i}", GETITEM, (Ref(name), i), {}, None) for i in range(len(value))
            ]
            outputs += [Ref(f"{name}_{i}") for i in range(len(value))]
        else:
            outputs.append(Ref(name))
        ends.append((len(inputs), len(outputs)))
    contents = Contents()
    traced = decompose(
        Materializer(Program(inputs, tuple(steps), tuple(outputs)), contents).exported()
    )
    whole = Capture(contents, original=True).exported(traced)
    names, results = list(whole.inputs), _values(traced.graph.output_node().args[0])

    def recipe(node: fx.Node, start: tuple[int, int], end: tuple[int, int]) -> Program | None:
        part = whole.returning(whole.outputs[start[1] : end[1]])
        # The ops after it were chosen for these strides.
        same = all(map(_same_strides, leaves(node.meta["val"]), results[start[1] : end[1]]))
        if not same or any(any(step.find(Weight)) for step in part.steps):
            return None
        return replace(part, inputs=dict.fromkeys(names[start[0] : end[0]]))

    return list(map(recipe, nodes, [(0, 0), *ends], ends))


def _same_strides(one: Any, other: Any) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return False
    strides = zip(one.shape, one.stride(), other.stride(), strict=False)
    return one.shape == other.shape and all(size <= 1 or a == b for size, a, b in strides)


def _paste(graph: fx.Graph, node: fx.Node, recipe: Any) -> None:
    made = dict(zip(recipe.inputs, _operands(node), strict=True))
    mode = next(leaves(node.meta["val"])).fake_mode
    with graph.inserting_before(node):
        for step in recipe.steps:
            args, kwargs = map_leaves((step.args, step.kwargs), Ref, lambda ref: made[ref.name])
            piece = made[step.name] = graph.call_function(ops.resolve(step.op), args, kwargs)
            values, named = _values((args, kwargs))
            piece.meta = {**node.meta, "val": inference.infer(piece.target, values, named, mode)}
    results = [made[output.name] for output in recipe.outputs]
    if isinstance(node.meta["val"], (tuple, list)):
        items: list[Any] = list(node.users)
        for item in items:
            item.replace_all_uses_with(results[item.args[1]])
            graph.erase_node(item)
    else:
        node.replace_all_uses_with(results[0])
    graph.erase_node(node)


def _to_edge(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Only here is the program hetq's own, to be changed in place."""
    with wrapped(ExportedProgram, "run_decompositions", _decompose):
        return original(*args, **kwargs)


def patches() -> Iterator[AbstractContextManager[None]]:
    yield wrapped(_program, "_gen_edge_manager_for_partitioners", _to_edge)
