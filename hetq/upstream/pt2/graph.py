"""An FX graph from the JSON in a `.pt2`, with its nodes under their saved names."""

import json
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from hetq.upstream.pt2.lookup import find_operator
from hetq.upstream.pt2.values import CPU, DTYPES, LAYOUTS, MEMORY_FORMATS, Values
from hetq.upstream.pt2.walk import PLAIN_LITERALS, Call, Json, Literals, Walk, module_stack

_LITERALS: Literals = {
    **PLAIN_LITERALS,
    "as_scalar_type": DTYPES.__getitem__,
    "as_layout": LAYOUTS.__getitem__,
    "as_memory_format": MEMORY_FORMATS.__getitem__,
    # A model that was exported on a GPU is lowered on the CPU like any other.
    "as_device": lambda _: CPU,
    "as_operator": find_operator,
}


def read_graph(saved: Json, values: Values, input_names: list[str] | None = None) -> GraphModule:
    """Its Python source is generated only if the module is called."""
    return _Reader(saved, values).read(input_names)


def literal(entry: Json) -> Any:
    ((kind, content),) = entry.items()
    return _LITERALS[kind](content)


class _Reader(Walk):
    literals = _LITERALS

    def __init__(self, saved: Json, values: Values) -> None:
        super().__init__(saved, values)
        self._values = values
        self._graph = Graph()
        self._root = torch.nn.Module()

    def read(self, input_names: list[str] | None) -> GraphModule:
        returned = self.walk(input_names)
        output = self._graph.output(returned)
        output.meta["val"] = torch.fx.map_arg(returned, lambda node: node.meta["val"])
        return _LazyGraphModule(self._root, self._graph)

    def add_input(self, name: str, value: Any) -> Node:
        node = self._create("placeholder", name, (), {}, name)
        self.set_value(node, value)
        return node

    def add_body(self, name: str, saved: Json) -> Node:
        self._root.add_module(name, read_graph(saved, self._values))
        return self._create("get_attr", name, (), {}, name)

    def add_call(self, call: Call) -> Node:
        target = find_operator(call.target)
        node = self._create("call_function", target, call.args, call.kwargs, call.name)
        _describe(node, call.metadata)
        if not isinstance(target, torch._ops.OpOverload):
            for source in node.all_input_nodes:
                if source.op == "get_attr":
                    _describe(source, call.metadata)
        return node

    def set_value(self, node: Node, value: Any) -> None:
        node.meta["val"] = value
        # A size that depends on the data is defined by the op, not by what unpacks its results.
        if node.target is not operator.getitem:
            self._values.learn(node)

    def _create(self, op: str, target: Any, args: tuple[Any, ...], kwargs: Json, name: str) -> Node:
        """`Graph.create_node`, without its search for a free name and its scan of the arguments."""
        graph = self._graph
        node = Node(graph, name, op, target, args, kwargs)
        graph._graph_namespace._used_names.add(name)
        graph._graph_namespace._obj_to_name[node] = name
        graph._root._prepend(node)
        graph._find_nodes_lookup_table.insert(node)
        graph._len += 1
        return node


def _describe(node: Node, metadata: Json) -> None:
    meta = node.meta
    meta["nn_module_stack"] = module_stack(metadata)
    if "stack_trace" in metadata:
        meta["stack_trace"] = str(metadata["stack_trace"])
    if "torch_fn" in metadata:
        meta["torch_fn"] = tuple(metadata["torch_fn"].split(";"))
    if "custom" in metadata:
        meta["custom"] = dict(json.loads(metadata["custom"]))
