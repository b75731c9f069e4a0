"""The walk over a graph in the JSON of a `.pt2`: which nodes it has, and under which names.

It imports no torch. `graph.py` makes FX nodes of what it finds, and `sketch.py` makes steps.
"""

import keyword
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from hetq.upstream.pt2.trust import NeedsCode, identifier, is_tensor_operator

Json = dict[str, Any]
Literals = Mapping[str, Callable[[Any], Any]]
"""How to read each kind of constant argument."""

PLAIN_LITERALS: Literals = {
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
}
STATE = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}
"""The kinds of input that are saved tensors, and the key of each one's path."""
READABLE_SCHEMA = 8
"""The major version of the format."""
POSITIONAL = 1
_WRAPPERS = ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor")


class ValueReader(Protocol):
    """Reads what the file says of the value of a node."""

    def tensor(self, meta: Json) -> Any: ...
    def integer(self, entry: Json) -> Any: ...
    def real(self, entry: Json) -> Any: ...
    def boolean(self, entry: Json) -> Any: ...


class Call(NamedTuple):
    name: str
    target: str
    """As the file spells it."""
    args: tuple[Any, ...]
    kwargs: Json
    parameters: tuple[str, ...]
    """The names of `args`, if the operator has a schema."""
    metadata: Json


class Walk(ABC):
    """A node is whatever a subclass returns for it. That then stands in its readers' arguments."""

    literals: Literals

    def __init__(self, saved: Json, values: ValueReader) -> None:
        self._saved = saved
        self._reader = values
        self._nodes: dict[str, Any] = {}

    @abstractmethod
    def add_input(self, name: str, value: Any) -> Any: ...

    @abstractmethod
    def add_body(self, name: str, saved: Json) -> Any:
        """A graph that a control flow op takes as an argument."""

    @abstractmethod
    def add_call(self, call: Call) -> Any: ...

    @abstractmethod
    def set_value(self, node: Any, value: Any) -> None:
        """Follows each `add_call`, once the nodes that take its result apart are added."""

    def walk(self, input_names: list[str] | None = None) -> Any:
        """Adds every node, and returns the graph's results."""
        for index, entry in enumerate(self._saved["inputs"]):
            name = value_name(entry)
            label = self._unused(name or (input_names[index] if input_names else f"arg{index}"))
            value = self._value(name) if name else self._argument(entry)
            self._nodes[label] = self.add_input(label, value)
        for call in self._saved["nodes"]:
            self._call(call)
        results = tuple(self._argument(entry) for entry in self._saved["outputs"])
        return results[0] if self._saved.get("is_single_tensor_return") else results

    def _unused(self, name: str) -> str:
        if identifier(name) in self._nodes:
            raise ValueError(f"two nodes are named {name}")
        return name

    def _spare_name(self, stem: str) -> str:
        name = stem
        while name in self._nodes or name in self._saved["tensor_values"]:
            name += "_"
        return name

    def _add(self, call: Call) -> Any:
        self._unused(call.name)
        node = self._nodes[call.name] = self.add_call(call)
        return node

    def _call(self, call: Json) -> None:
        target, outputs, metadata = call["target"], call["outputs"], call["metadata"]
        arguments = self._arguments(target, call["inputs"])
        single = len(outputs) == 1 and call.get("is_hop_single_tensor_return") is not False
        result = value_name(outputs[0]) if single else None
        name = result or call.get("name")
        name = name or self._spare_name(f"{_stem(target)}_{len(self._nodes)}")
        node = self._add(Call(name, target, *arguments, metadata))
        if result:
            self.set_value(node, self._value(result))
        elif not outputs or (len(outputs) == 1 and "as_none" in outputs[0]):
            self.set_value(node, None)
        else:
            parts = _elements(outputs[0]) if single else outputs
            self.set_value(node, tuple(self._unpack(name, parts, metadata)))

    def _unpack(self, source: str, parts: list[Json], metadata: Json) -> list[Any]:
        """The `getitem` nodes of an op with several results, which the file leaves implicit."""
        results = []
        for index, part in enumerate(parts):
            name = value_name(part)
            label = name or self._spare_name(f"{source}_item_{index}")
            args = self._nodes[source], index
            node = self._add(Call(label, "_operator.getitem", args, {}, (), metadata))
            if name:
                value = self._value(name)
            elif isinstance(next(iter(part.values())), list):
                value = self._unpack(label, _elements(part), metadata)
            else:
                value = self._argument(part)
            self.set_value(node, value)
            results.append(value)
        return results

    def _arguments(
        self, target: str, inputs: list[Json]
    ) -> tuple[tuple[Any, ...], Json, tuple[str, ...]]:
        args, kwargs, names = [], {}, []
        is_function = not target.startswith("torch.ops.")
        for entry in inputs:
            name, value = entry["name"], self._argument(entry["arg"])
            positional = entry.get("kind") == POSITIONAL or not name
            # `from` is an argument of ATen's, but cannot be a keyword argument in Python.
            if positional or is_function or keyword.iskeyword(name):
                args.append(value)
                names.append(name)
            else:
                kwargs[identifier(name)] = value
        return tuple(args), kwargs, tuple(names) if is_tensor_operator(target) else ()

    def _argument(self, entry: Json) -> Any:
        ((kind, content),) = entry.items()
        if kind == "as_tensor":
            return self._nodes[content["name"]]
        if kind in self.literals:
            return self.literals[kind](content)
        if kind == "as_name":
            return self._nodes[content]
        if kind in _WRAPPERS:
            return self._argument(content)
        if kind == "as_string_to_argument":
            return {key: self._argument(value) for key, value in content.items()}
        if kind == "as_graph":
            name = identifier(content["name"])
            if name not in self._nodes:
                self._nodes[name] = self.add_body(name, content["graph"])
            return self._nodes[name]
        if kind == "as_custom_obj":
            raise NeedsCode(f"an object of the class {content['class_fqn']!r}")
        return [self._argument(element) for element in _elements(entry)]

    def _value(self, name: str) -> Any:
        saved = self._saved
        if name in saved["tensor_values"]:
            return self._reader.tensor(saved["tensor_values"][name])
        if name in saved["sym_int_values"]:
            return self._reader.integer(saved["sym_int_values"][name])
        if name in saved["sym_bool_values"]:
            return self._reader.boolean(saved["sym_bool_values"][name])
        return self._reader.real(saved["sym_float_values"][name])


def value_name(entry: Json) -> str | None:
    """The name of the one value that an argument refers to, if it does."""
    ((kind, content),) = entry.items()
    if kind == "as_tensor":
        return str(content["name"])
    return content.get("as_name") if kind in _WRAPPERS else None


def written_path(spec: Json) -> str | None:
    """What an output spec's content names: the buffer, parameter or input that it is for."""
    return next((path for key, path in spec.items() if key.endswith("_name")), None)


def module_stack(metadata: Json) -> dict[str, tuple[str, str]]:
    """A call's `nn_module_stack`."""
    entries = metadata.get("nn_module_stack", "").split(";")
    return dict(_module_call(entry) for entry in entries if entry)


@lru_cache(maxsize=1024)
def _module_call(entry: str) -> tuple[str, tuple[str, str]]:
    """Reads `key,path,class`, where a key and a path may both hold `slice(1, 2, None)`."""
    *parts, kind = entry.split(",")
    half = len(parts) // 2
    return ",".join(parts[:half]), (",".join(parts[half:]), kind)


def _stem(target: str) -> str:
    return target.split(".")[-2 if is_tensor_operator(target) else -1]


def _elements(entry: Json) -> list[Json]:
    """The items of a list argument, each as an argument of its own."""
    ((kind, content),) = entry.items()
    inner = "as_tensors" if kind == "as_nested_tensors" else kind.removesuffix("s")
    if inner == kind:
        raise ValueError(f"unknown kind of argument {kind!r}")
    return [{inner: element} for element in content]
