"""FX graphs to programs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from hetq.graph.model import Packed
from hetq.ir import ops
from hetq.ir.origin import origins
from hetq.ir.program import Program, Ref, Spec, Step, Symbol, Weight
from hetq.ir.provenance import scope_of, source_of
from hetq.ir.qparams import qparams_of
from hetq.ir.tensors import Contents
from hetq.trees import map_leaves
from hetq.upstream.shapes import depends_on_data, example_size

_MANY_BLOCKS = 1024
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def lifted_tensors(exported: ExportedProgram) -> dict[str, tuple[str, torch.Tensor]]:
    """For each placeholder that is a parameter, buffer or constant: its path and its tensor."""
    tensors = {**exported.state_dict, **exported.constants}
    return {
        spec.arg.name: (spec.target, tensors[spec.target])
        for spec in exported.graph_signature.input_specs
        if spec.target in tensors
    }


class Capture:
    """Turns graphs into programs, and puts their constants in `contents`.

    With `original`, the graph is the user's own, so each node is its own origin. `foreign` makes
    an argument of any attribute that is neither a tensor nor a graph.
    """

    def __init__(
        self,
        contents: Contents,
        *,
        original: bool = False,
        foreign: Callable[[Any], Any] | None = None,
    ) -> None:
        self._contents = contents
        self._original = original
        self._foreign = foreign
        self._examples: dict[Any, int | None] = {}
        self._ranges: dict[Any, Any] = {}
        """Of the sizes that depend on the data, whose symbols each pass makes anew."""

    def exported(self, exported: ExportedProgram, keep: frozenset[str] = frozenset()) -> Program:
        """Lifted tensors become weights, but for those whose paths are in `keep`."""
        parameters = set(exported.graph_signature.parameters)
        weights = {
            name: self._contents.add(tensor, path, path in parameters)
            for name, (path, tensor) in lifted_tensors(exported).items()
            if path not in keep
        }
        program = self.module(exported.graph_module, weights)
        ranges = {**self._ranges, **exported.range_constraints}
        symbols = {
            symbol: Symbol(ranges[symbol].lower, ranges[symbol].upper, example)
            for symbol, example in self._examples.items()
            if symbol in ranges
        }
        return replace(program, symbols=symbols)

    def module(
        self, module: fx.GraphModule, weights: Mapping[str, Weight] = {}, owner: str | None = None
    ) -> Program:
        marked = {} if self._original else origins(module.graph)
        known: dict[fx.Node, Any] = {}
        inputs, steps = {}, []
        for node in module.graph.nodes:
            if node.op == "placeholder":
                known[node] = weights.get(node.name) or Ref(node.name)
                if node.name not in weights:
                    inputs[node.name] = self._value(node.meta.get("val"))
            elif node.op == "get_attr":
                user = next(iter(node.users), node).name
                known[node] = self._attribute(module, node, owner or user)
            elif node.op == "call_function":
                origin = (owner or node.name) if self._original else marked[node]
                steps.append(self._step(node, known, origin))
                known[node] = Ref(node.name)
        outputs = map_leaves(module.graph.output_node().args[0], fx.Node, known.get)
        outputs = tuple(outputs) if isinstance(outputs, (tuple, list)) else (outputs,)
        return Program(inputs, tuple(steps), outputs)

    def _attribute(self, module: fx.GraphModule, node: fx.Node, owner: str) -> Any:
        held = attrgetter(str(node.target))(module)
        if isinstance(held, torch.Tensor):
            name = node.meta.get("weight_name", str(node.target))
            return self._contents.add(held, name, isinstance(held, torch.nn.Parameter))
        if isinstance(held, fx.GraphModule):
            return self.module(held, owner=owner)
        return self._foreign(held) if self._foreign else held

    def _step(self, node: fx.Node, known: Mapping[fx.Node, Any], origin: str | None) -> Step:
        args, kwargs = map_leaves((node.args, node.kwargs), fx.Node, known.get)
        step = Step(
            node.name,
            ops.name_of(node.target),
            args,
            kwargs,
            self._value(node.meta["val"]) if "val" in node.meta else self._of_qdq(node),
            origin,
            scope_of(tuple((node.meta.get("nn_module_stack") or {}).items()))
            if self._original
            else (),
            source_of(node.meta.get("stack_trace") or "") if self._original else None,
            # Rebuilt as plain dicts, which a process without the backend can unpickle.
            custom=map_leaves(node.meta.get("custom"), (), repr),
            parameters=ops.parameters_of(node.target),
        )
        return with_qparams(step, self._contents)

    def _of_qdq(self, node: fx.Node) -> Spec | None:
        """Converting adds q/dq nodes without values."""
        source: Any = node
        while "val" not in source.meta and source.op == "call_function" and source.all_input_nodes:
            source = source.all_input_nodes[0]
        held = source.meta.get("val")
        if source.op == "get_attr":
            held = attrgetter(source.target)(node.graph.owning_module)
        base = ops.name_of(node.target).split(".")[1]
        if base not in ops.QDQ or not isinstance(held, torch.Tensor):
            return None
        integer = next((a for a in node.args if isinstance(a, torch.dtype)), torch.int8)
        real = node.kwargs.get("out_dtype") or torch.float32
        return replace(self._value(held), dtype=integer if base in ops.QUANTIZE else real)

    def _value(self, value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return tuple(map(self._value, value))
        if isinstance(value, torch.Tensor):
            return Spec(value.dtype, self._value(value.shape), _channels_last(value))
        if isinstance(value, _SYMBOLIC):
            node: Any = value.node
            expr = node.expr
            for symbol in expr.free_symbols:
                self._examples[symbol] = example_size(node.shape_env, symbol)
                if depends_on_data(symbol):
                    self._ranges[symbol] = node.shape_env.var_to_range[symbol]
            return int(expr) if expr.is_Integer else expr
        return value


def with_qparams(step: Step, contents: Contents) -> Step:
    """Those of a q/dq step, from its arguments."""
    if step.base not in ops.QDQ:
        return step

    def elements(weight: Weight) -> Sequence[Any]:
        flat = contents[weight.key].detach().flatten()
        if math.prod(weight.spec.shape[1:]) == 1 or len(flat) < _MANY_BLOCKS:
            return tuple(flat.tolist())
        array = (flat.float() if flat.is_floating_point() else flat).numpy()
        return Packed(array.tobytes(), array.dtype.char)

    return replace(step, qparams=qparams_of(step, elements))


def _channels_last(tensor: torch.Tensor) -> bool:
    """With one channel or one pixel a tensor is both; the runtime then takes it as contiguous."""
    if tensor.dim() != 4:
        return False
    shape, stride = map_leaves((tensor.shape, tensor.stride()), torch.SymInt, lambda n: n.node.hint)
    if None in shape or shape[1] == 1 or shape[2] * shape[3] == 1:
        return False
    return stride[1] == 1 and stride[3] == shape[1] and stride[2] == shape[1] * shape[3]
