"""Several methods as one model, whose program has the steps of each, side by side.

    encoder: x → linear        x → linear :decoder
    joined:  encoder_x → encoder_linear,  decoder_x → decoder_linear

Methods share no step, so placing and lowering need not know of them. They may share state.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import sympy
from torch.export import ExportedProgram

from hetq.errors import InputError
from hetq.graph.model import Graph
from hetq.ir.capture import lifted_tensors
from hetq.ir.describe import describe
from hetq.ir.float_model import FloatModel, SourceModel
from hetq.ir.language import DECODE, PREFILL
from hetq.ir.program import Program, Ref, Spec, Step, Weight
from hetq.ir.tensors import Contents
from hetq.trees import map_leaves


class SourceMethods:
    """The user's methods as they were exported. They share each tensor that is the same memory."""

    def __init__(self, programs: Mapping[str, ExportedProgram]) -> None:
        self.contents = Contents(
            {
                f"{method}/{path}": tensor
                for method, exported in programs.items()
                for path, tensor in lifted_tensors(exported).values()
            }
        )
        self._sources = {name: SourceModel(each, self.contents) for name, each in programs.items()}

    def graph(self) -> Graph:
        sources = self._sources.items()
        return _described({n: _renamed(s.program, f"{n}_{{}}".format) for n, s in sources})

    def functional(self) -> FloatModel:
        models = {name: source.functional() for name, source in self._sources.items()}
        shared: dict[str, str] = {}
        for method, model in models.items():
            for name, weight in model.state.items():
                shared.setdefault(weight.key, f"{method}_{name}")
        taken: set[sympy.Symbol] = set()
        return _joined(
            {name: _sharing(_own_symbols(m, taken), name, shared) for name, m in models.items()}
        )


def apart(model: FloatModel) -> FloatModel:
    """A language model as `prefill` and `decode`, each for a fixed number of tokens."""
    assert model.language
    programs = _twins(model.program, model.language.chunk)
    methods = {n: FloatModel(_without_sizes(p), {}, ()) for n, p in programs.items()}
    constants = {"get_max_seq_len": model.language.chunk, "enable_dynamic_shape": False}
    joined = _joined(methods)
    return replace(joined, language=model.language, constants={**model.constants, **constants})


def graph_apart(program: Program, chunk: int) -> Graph:
    """In which each node of `decode` knows its twin in `prefill`."""
    graph = _described(_twins(program, chunk))
    return Graph(
        replace(node, twin=twin_of(node.name)) if node.method == DECODE else node
        for node in graph.nodes.values()
    )


def twin_of(name: str) -> str:
    return name.removeprefix(f"{DECODE}_")


def _twins(program: Program, chunk: int) -> dict[str, Program]:
    [length] = program.symbols
    decode = _renamed(program, f"{DECODE}_{{}}".format)
    return {PREFILL: _resized(program, {length: chunk}), DECODE: _resized(decode, {length: 1})}


def _side_by_side(programs: Iterable[Program], outputs: Iterable[Any]) -> Program:
    each = list(programs)
    joined = Program(
        {name: value for program in each for name, value in program.inputs.items()},
        tuple(step for program in each for step in program.steps),
        tuple(outputs),
        {symbol: bounds for program in each for symbol, bounds in program.symbols.items()},
    )
    if len(joined.by_name) < len(joined.steps):
        raise InputError("With their methods' names before them, two ops are alike. Rename one.")
    return joined


def _described(programs: Mapping[str, Program]) -> Graph:
    outputs = (output for program in programs.values() for output in program.outputs)
    graph = describe(_side_by_side(programs.values(), outputs))
    methods = {name: method for method, program in programs.items() for name in program.values}
    return Graph(
        replace(node, method=methods[node.inputs[0] if node.kind == "output" else node.name])
        for node in graph.nodes.values()
    )


def _joined(methods: Mapping[str, FloatModel]) -> FloatModel:
    each = methods.values()
    written = (output for model in each for output in model.program.outputs[: len(model.writes)])
    outputs = *written, *(output for model in each for output in model.outputs)
    return FloatModel(
        _side_by_side((model.program for model in each), outputs),
        {name: weight for model in each for name, weight in model.state.items()},
        tuple(name for model in each for name in model.writes),
        methods=methods,
    )


def _sharing(model: FloatModel, method: str, shared: Mapping[str, str]) -> FloatModel:
    """Under its method's name, and with all that any method writes to as state, by `shared`."""
    names = {name: shared[weight.key] for name, weight in model.state.items()}
    state = {names[name]: weight for name, weight in model.state.items()}

    def new(name: str) -> str:
        return names.get(name) or f"{method}_{name}"

    def read(weight: Weight) -> Weight | Ref:
        if weight.key not in shared:
            return weight
        state.setdefault(shared[weight.key], weight)
        return Ref(shared[weight.key])

    program = _renamed(model.program, new)
    steps = tuple(step.mapped(Weight, read) for step in program.steps)
    outputs = map_leaves(program.outputs, Weight, read)
    inputs = {name: weight.spec for name, weight in state.items()} | dict(program.inputs)
    program = Program(inputs, steps, outputs, program.symbols)
    return replace(model, program=program, state=state, writes=tuple(map(new, model.writes)))


def _renamed(program: Program, new: Callable[[str], str]) -> Program:
    """With the origins, which are names in the user's graph."""
    return _each_step(program.renamed(new), lambda s: replace(s, origin=s.origin and new(s.origin)))


def _each_step(program: Program, change: Callable[[Step], Step]) -> Program:
    """In the bodies of control flow too."""
    steps = (step.mapped(Program, lambda body: _each_step(body, change)) for step in program.steps)
    return replace(program, steps=tuple(map(change, steps)))


def _own_symbols(model: FloatModel, taken: set[sympy.Symbol]) -> FloatModel:
    """Export gives the sizes of different methods the same names."""
    new = {}
    for old in model.program.symbols:
        names = (f"{old.name.rstrip('0123456789')}{number}" for number in count())
        symbols = (sympy.Symbol(name, **old.assumptions0) for name in names)
        used = {symbol.name for symbol in taken}
        taken.add(symbol := next(each for each in symbols if each.name not in used))
        new[old] = symbol
    return replace(model, program=_resized(model.program, new))


def _resized(program: Program, sizes: Mapping[sympy.Symbol, Any]) -> Program:
    """With a number or another symbol for each symbol."""
    known = {old: sympy.sympify(new) for old, new in sizes.items()}

    def resized(value: Any) -> Any:
        if isinstance(value, Spec):
            return replace(value, shape=map_leaves(value.shape, sympy.Basic, resized))
        if isinstance(value, Program):
            inputs = map_leaves(dict(value.inputs), (Spec, sympy.Basic), resized)
            steps = (
                replace(s.mapped(Program, resized), value=map_leaves(s.value, kinds, resized))
                for s in value.steps
            )
            return replace(value, inputs=inputs, steps=tuple(steps))
        return int(size) if (size := value.xreplace(known)).is_Integer else size

    kinds = Spec, sympy.Basic
    symbols = {known[old]: each for old, each in program.symbols.items() if known[old].is_Symbol}
    return replace(resized(program), symbols=symbols)


def _without_sizes(program: Program) -> Program:
    """A size that has become a number needs no step."""
    numbers = {Ref(s.name): s.value for s in program.steps if isinstance(s.value, int)}
    steps = (step.mapped(Ref, lambda ref: numbers.get(ref, ref)) for step in program.steps)
    return replace(program, steps=tuple(steps)).returning(program.outputs)
