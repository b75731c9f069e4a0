"""An FX graph from the JSON in a `.pt2`, with its nodes under their saved names."""

import json
import keyword
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch._export.serde.schema import ArgumentKind
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from hetq.upstream.pt2_trust import NeedsCode, find_operator, identifier
from hetq.upstream.pt2_values import CPU, DTYPES, LAYOUTS, MEMORY_FORMATS, Values

Json = dict[str, Any]

_LITERALS: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda _: None,
    "as_int": int,
    "as_float": float,
    "as_bool": bool,
    "as_string": str,
    "as_ints": lambda values: list(map(int, values)),
    "as_floats": lambda values: list(map(float, values)),
    "as_bools": lambda values: list(map(bool, values)),
    "as_strings": lambda values: list(map(str, values)),
    "as_int_lists": lambda rows: [tuple(map(int, row)) for row in rows],
    "as_float_lists": lambda rows: [list(map(float, row)) for row in rows],
    "as_complex": lambda parts: complex(float(parts["real"]), float(parts["imag"])),
    "as_scalar_type": DTYPES.__getitem__,
    "as_layout": LAYOUTS.__getitem__,
    "as_memory_format": MEMORY_FORMATS.__getitem__,
    # A model that was exported on a GPU is lowered on the CPU like any other.
    "as_device": lambda _: CPU,
    "as_operator": find_operator,
}
_WRAPPERS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")


def read_graph(saved: Json, values: Values, input_names: list[str] | None = None) -> GraphModule:
    """Its Python source is generated only if the module is called."""
    return _Reader(saved, values).read(input_names)


def literal(entry: Json) -> Any:
    ((kind, content),) = entry.items()
    return _LITERALS[kind](content)


def value_name(entry: Json) -> str | None:
    """The name of the one value that an argument refers to, if it does."""
    ((kind, content),) = entry.items()
    if kind == "as_tensor":
        return str(content["name"])
    return content.get("as_name") if kind in _WRAPPERS else None


class _Reader:
    def __init__(self, saved: Json, values: Values) -> None:
        self._saved = saved
        self._values = values
        self._graph = Graph()
        self._root = torch.nn.Module()
        self._nodes: dict[str, Node] = {}

    def read(self, input_names: list[str] | None) -> GraphModule:
        for index, entry in enumerate(self._saved["inputs"]):
            name = value_name(entry)
            target = name or (input_names[index] if input_names else f"arg{index}")
            node = self._add("placeholder", target, (), {}, target)
            node.meta["val"] = self._value(name) if name else self._argument(entry)
            self._values.learn(node)
        for call in self._saved["nodes"]:
            self._call(call)
        results = tuple(self._argument(entry) for entry in self._saved["outputs"])
        returned = results[0] if self._saved.get("is_single_tensor_return") else results
        output = self._graph.output(returned)
        output.meta["val"] = torch.fx.map_arg(returned, lambda node: node.meta["val"])
        return _LazyGraphModule(self._root, self._graph)

    def _add(self, op: str, target: Any, args: tuple[Any, ...], kwargs: Json, name: str) -> Node:
        """`Graph.create_node`, without its search for a free name and its scan of the arguments."""
        graph = self._graph
        if identifier(name) in self._nodes:
            raise ValueError(f"two nodes are named {name}")
        node = self._nodes[name] = Node(graph, name, op, target, args, kwargs)
        graph._graph_namespace._used_names.add(name)
        graph._graph_namespace._obj_to_name[node] = name
        graph._root._prepend(node)
        graph._find_nodes_lookup_table.insert(node)
        graph._len += 1
        return node

    def _spare_name(self, stem: str) -> str:
        name = stem
        while name in self._nodes or name in self._saved["tensor_values"]:
            name += "_"
        return name

    def _call(self, call: Json) -> None:
        target = find_operator(call["target"])
        args, kwargs = self._arguments(target, call["inputs"])
        outputs = call["outputs"]
        single = len(outputs) == 1 and call.get("is_hop_single_tensor_return") is not False
        result = value_name(outputs[0]) if single else None
        name = result or call.get("name")
        name = name or self._spare_name(f"{target.__name__.partition('.')[0]}_{len(self._nodes)}")
        node = self._add("call_function", target, args, kwargs, name)
        metadata = call["metadata"]
        _describe(node, metadata)
        if result:
            node.meta["val"] = self._value(result)
        elif not outputs or (len(outputs) == 1 and "as_none" in outputs[0]):
            node.meta["val"] = None
        else:
            parts = _elements(outputs[0]) if single else outputs
            node.meta["val"] = tuple(self._unpack(node, parts, metadata))
        self._values.learn(node)
        if not isinstance(target, torch._ops.OpOverload):
            for source in node.all_input_nodes:
                if source.op == "get_attr":
                    _describe(source, metadata)

    def _unpack(self, source: Node, parts: list[Json], metadata: Json) -> list[Any]:
        """The `getitem` nodes of an op with several results, which the file leaves implicit."""
        results = []
        for index, part in enumerate(parts):
            name = value_name(part)
            value = self._value(name) if name else None
            label = name or self._spare_name(f"{source.name}_item_{index}")
            node = self._add("call_function", operator.getitem, (source, index), {}, label)
            _describe(node, metadata)
            if not name:
                nested = isinstance(next(iter(part.values())), list)
                value = (
                    self._unpack(node, _elements(part), metadata)
                    if nested
                    else self._argument(part)
                )
            node.meta["val"] = value
            results.append(value)
        return results

    def _arguments(self, target: Any, inputs: list[Json]) -> tuple[tuple[Any, ...], Json]:
        args, kwargs = [], {}
        is_function = not isinstance(target, torch._ops.OperatorBase)
        for entry in inputs:
            name, value = entry["name"], self._argument(entry["arg"])
            positional = entry.get("kind") == ArgumentKind.POSITIONAL or not name
            # `from` is an argument of ATen's, but cannot be a keyword argument in Python.
            if positional or is_function or keyword.iskeyword(name):
                args.append(value)
            else:
                kwargs[identifier(name)] = value
        return tuple(args), kwargs

    def _argument(self, entry: Json) -> Any:
        ((kind, content),) = entry.items()
        if kind == "as_tensor":
            return self._nodes[content["name"]]
        if kind in _LITERALS:
            return _LITERALS[kind](content)
        if kind == "as_name":
            return self._nodes[content]
        if kind in _WRAPPERS:
            return self._argument(content)
        if kind == "as_string_to_argument":
            return {key: self._argument(value) for key, value in content.items()}
        if kind == "as_graph":
            name = identifier(content["name"])
            if name not in self._nodes:
                self._root.add_module(name, read_graph(content["graph"], self._values))
                self._add("get_attr", name, (), {}, name)
            return self._nodes[name]
        if kind == "as_custom_obj":
            raise NeedsCode(f"an object of the class {content['class_fqn']!r}")
        return [self._argument(element) for element in _elements(entry)]

    def _value(self, name: str) -> Any:
        saved = self._saved
        if name in saved["tensor_values"]:
            return self._values.tensor(saved["tensor_values"][name])
        if name in saved["sym_int_values"]:
            return self._values.integer(saved["sym_int_values"][name])
        if name in saved["sym_bool_values"]:
            return self._values.boolean(saved["sym_bool_values"][name])
        return self._values.real(saved["sym_float_values"][name])


def _elements(entry: Json) -> list[Json]:
    """The items of a list argument, each as an argument of its own."""
    ((kind, content),) = entry.items()
    inner = "as_tensors" if kind == "as_nested_tensors" else kind.removesuffix("s")
    if inner == kind:
        raise ValueError(f"unknown kind of argument {kind!r}")
    return [{inner: element} for element in content]


def _describe(node: Node, metadata: Json) -> None:
    meta = node.meta
    meta["nn_module_stack"] = dict(_module_stack(metadata.get("nn_module_stack", "")))
    if "stack_trace" in metadata:
        meta["stack_trace"] = str(metadata["stack_trace"])
    if "torch_fn" in metadata:
        meta["torch_fn"] = tuple(metadata["torch_fn"].split(";"))
    if "custom" in metadata:
        meta["custom"] = dict(json.loads(metadata["custom"]))


def _module_stack(text: str) -> list[tuple[str, tuple[str, str]]]:
    return [_module_call(entry) for entry in text.split(";") if entry]


@lru_cache(maxsize=1024)
def _module_call(entry: str) -> tuple[str, tuple[str, str]]:
    """Reads `key,path,class`, where a key and a path may both hold `slice(1, 2, None)`."""
    *parts, kind = entry.split(",")
    half = len(parts) // 2
    return ",".join(parts[:half]), (",".join(parts[half:]), kind)
