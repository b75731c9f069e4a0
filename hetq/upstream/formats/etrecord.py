"""The Edge graph in an ETRecord's JSON, as a `Program` to describe. It imports no torch.

The format is an older relative of the `.pt2`'s. No name in it is ever looked up or imported.
"""

from dataclasses import replace
from typing import Any

from hetq.ir import ops
from hetq.ir.program import Program, Ref, Spec, Step, Weight
from hetq.ir.provenance import scope_of, source_of
from hetq.ir.qparams import qparams_of
from hetq.upstream.pt2.constants import DTYPES
from hetq.upstream.pt2.walk import STATE, Json, module_stack, value_name

IDENTIFIER = "ETRECORD_V0"
EDGE = "edge_dialect_exported_program"
_PREFIXES = "executorch.exir.dialects.edge.ops.", "executorch.exir.dialects.backend.ops."
_MOST_AXES = 64
_DTYPES: dict[int, Any] = {**DTYPES, 14: DTYPES[28], 15: DTYPES[30], 16: DTYPES[29]}


def edge_program(saved: Json) -> tuple[Program, dict[str, int]]:
    """With each step's debug handle. An op with several results has no `getitem` steps."""
    graph, signature = (saved["graph_module"][part] for part in ("graph", "signature"))
    specs = {name: _spec(meta) for name, meta in graph["tensor_values"].items()}
    known: dict[str | None, Ref | Weight] = {}
    for kind, spec in (next(iter(each.items())) for each in signature["input_specs"]):
        if kind in STATE:
            path, name = str(spec[STATE[kind]]), spec["arg"]["name"]
            known[name] = Weight(path, path, specs[name])
    names = (name for entry in graph["inputs"] for name in _names(entry) if name not in known)
    inputs = {name: specs.get(name) for name in names}
    known |= {name: Ref(name) for name in inputs}

    def argument(entry: Json) -> Any:
        ((kind, content),) = entry.items()
        if found := [known[name] for name in _names(entry)]:
            return found if isinstance(content, list) else found[0]
        if kind == "as_scalar_type":
            return _DTYPES.get(content)
        return None if kind in ("as_none", "as_graph") else content

    steps, handles = [], {}
    for position, call in enumerate(graph["nodes"]):
        results = [name for entry in call["outputs"] for name in _names(entry)]
        name, notes = str(call.get("name") or [*results, f"op_{position}"][0]), call["metadata"]
        values = tuple(specs[each] for each in results if each in specs)
        step = Step(
            name,
            _operator(call["target"]),
            tuple(argument(entry["arg"]) for entry in call["inputs"]),
            {},
            values[0] if len(values) == 1 else values,
            name,
            scope_of(tuple(module_stack(notes).items())),
            source_of(notes.get("stack_trace") or ""),
            parameters=tuple(str(entry["name"]) for entry in call["inputs"]),
        )
        # The scales of each channel are among the weights.
        if step.base in ops.QDQ and not any(isinstance(a, Weight) for a in step.args[1:]):
            step = replace(step, qparams=qparams_of(step, lambda weight: ()))
        steps.append(step)
        known |= dict.fromkeys(results, Ref(name))
        if handle := notes.get("debug_handle"):
            handles[name] = int(handle)
    returned = (each["user_output"]["arg"] for each in signature["output_specs"] if _own(each))
    return Program(inputs, tuple(steps), tuple(map(argument, returned))), handles


def _own(output: Json) -> bool:
    return "user_output" in output


def _operator(target: str) -> str:
    for prefix in (*_PREFIXES, "torch.ops.", "_"):
        target = target.removeprefix(prefix)
    return target


def _names(entry: Json) -> list[str]:
    """Of the values that an argument or a result is, or lists."""
    ((kind, content),) = entry.items()
    if kind == "as_tensors":
        return [str(each["name"]) for each in content]
    if kind == "as_optional_tensors":
        return [str(each["as_tensor"]["name"]) for each in content if "as_tensor" in each]
    if kind == "as_sym_ints":
        return [str(each["as_name"]) for each in content if "as_name" in each]
    return [name] if (name := value_name(entry)) else []


def _spec(meta: Json) -> Spec:
    """A dynamic size counts as its example's."""
    if len(meta["sizes"]) > _MOST_AXES:
        raise ValueError("a shape is too large")
    sizes = (size if "as_int" in size else size["as_expr"].get("hint") for size in meta["sizes"])
    shape = tuple(min(int((size or {}).get("as_int", 1)), 2**40) for size in sizes)
    return Spec(_DTYPES[meta["dtype"]], shape)
