"""The user's model in the form that can be cut anywhere: no op writes to a tensor."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from hetq.errors import InputError
from hetq.graph.model import Graph
from hetq.ir import ops
from hetq.ir.capture import Capture, lifted_tensors
from hetq.ir.describe import describe
from hetq.ir.language import ATTENTION, Language
from hetq.ir.materialize import Materializer
from hetq.ir.program import BUILT_IN, GETITEM, Program, Ref, Spec, Step, Weight
from hetq.ir.tensors import Contents
from hetq.trees import map_leaves
from hetq.upstream.torch_names import aten_op, pytree, schema_of

FORWARD = "forward"
_LARGEST: Mapping[Any, int] = {torch.bool: 1 << 20, torch.int64: 256 << 10}
_WRITES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
    OutputKind.PARAMETER_MUTATION,
)


@dataclass(frozen=True)
class FloatModel:
    """A program whose first outputs are the new values of the inputs named in `writes`."""

    program: Program
    state: Mapping[str, Weight]
    """The inputs that are mutable buffers, with their first values."""
    writes: tuple[str, ...]
    trees: tuple[str, str] | None = None
    """How inputs and outputs nest, serialized."""
    methods: Mapping[str, "FloatModel"] = field(default_factory=dict)
    """If it has any, the program is all of theirs, and each sample begins with a method's name."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """What each constant method of the `.pte` returns."""
    language: Language | None = None

    @property
    def each(self) -> Mapping[str, "FloatModel"]:
        """By the names that they have in the `.pte`."""
        return self.methods or {FORWARD: self}

    @property
    def remembers(self) -> bool:
        """Whether a sample's outputs depend on the samples before it."""
        return bool(self.state or (self.language and self.methods))

    def called(self, sample: Sequence[Any]) -> tuple[str, Sequence[Any]]:
        """A sample's method, and its inputs."""
        return (sample[0], sample[1:]) if self.methods else (FORWARD, sample)

    def having(self, names: Collection[str]) -> list[str]:
        """The methods that have all of these tensors."""
        return [n for n, own in self.each.items() if own.program.values.keys() >= set(names)]

    def part(self, program: Program, method: str) -> Program:
        """One method of a program that has this model's signature."""
        if not self.methods:
            return program
        own, (written, given) = self.methods[method].program, self._positions(method)
        part = program.returning(program.outputs[n] for n in (*written, *given))
        symbols = {s: b for s, b in program.symbols.items() if s in own.symbols or not b.example}
        return replace(part, inputs={n: program.inputs[n] for n in own.inputs}, symbols=symbols)

    def among_all(self, method: str, outputs: Sequence[Any]) -> tuple[Any, ...]:
        """One method's outputs at their positions in the model's, with None for the rest."""
        if not self.methods:
            return tuple(outputs)
        given = dict(zip(self._positions(method)[1], outputs, strict=True))
        return tuple(map(given.get, range(len(self.writes), len(self.program.outputs))))

    def _positions(self, method: str) -> tuple[range, range]:
        """Among the program's outputs: of the method's writes, and of what it returns."""
        own = self.methods[method]
        before = list(self.methods.values())[: list(self.methods).index(method)]
        written = sum(len(other.writes) for other in before)
        given = len(self.writes) + sum(len(other.outputs) for other in before)
        return range(written, written + len(own.writes)), range(given, given + len(own.outputs))

    @cached_property
    def method_of(self) -> Mapping[str, str]:
        """By unit. Empty if there is only one method."""
        return {unit: name for name, own in self.methods.items() for unit in own.steps}

    @cached_property
    def fused(self) -> frozenset[str]:
        """The units that run on ExecuTorch's own attention kernel, wherever they are placed."""
        return frozenset(self.units[s.name] for s in self.program.steps if s.base == ATTENTION)

    @cached_property
    def wholly_quantized(self) -> bool:
        """Whether it has been through PT2E, whose quantizer has decided on every op."""
        return any(step.base in ops.PT2E_QDQ for step in self.program.steps)

    @cached_property
    def quantized(self) -> frozenset[str]:
        """The units that the user has quantized already, and that stay as they are."""
        steps = self.program.steps
        # Some layers have no q/dq steps, but spell out their arithmetic on integer weights.
        spelt_out = {
            step.scope
            for step in steps
            if step.base not in ops.QDQ
            if any(w.parameter and w.spec.dtype == torch.int8 for w in step.find(Weight))
        }
        return frozenset(
            self.units[step.name]
            for step in steps
            if self.wholly_quantized or step.base in ops.QDQ or step.scope in spelt_out
        )

    @cached_property
    def constant_tables(self) -> frozenset[str]:
        """The steps that make a small mask or table of indices, and depend on no input."""
        program, fixed = self.program, set[str]()
        for step in program.steps:
            if fixed.issuperset(step.reads) and foldable(step):
                fixed.add(step.name)
        specs = {name: program.values[name] for name in fixed}
        return frozenset(
            name
            for name, spec in specs.items()
            if program.nbytes(spec) <= _LARGEST.get(getattr(spec, "dtype", None), -1)
        )

    @cached_property
    def custom(self) -> frozenset[str]:
        """The namespaces of its custom operators."""
        return frozenset(map(ops.namespace, self.program.operators())) - BUILT_IN

    @cached_property
    def inputs(self) -> Mapping[str, Any]:
        """Those that a caller gives."""
        return {name: v for name, v in self.program.inputs.items() if name not in self.state}

    @property
    def outputs(self) -> tuple[Any, ...]:
        """Those that a caller gets."""
        return self.program.outputs[len(self.writes) :]

    @cached_property
    def input_symbols(self) -> Mapping[Any, tuple[str, int | None]]:
        """Each dynamic size, with the first input and axis that have it. An integer has no axis."""
        found: dict[Any, tuple[str, int | None]] = {}
        for name, value in self.inputs.items():
            for axis, size in (
                enumerate(value.shape) if isinstance(value, Spec) else [(None, value)]
            ):
                for symbol in sorted(getattr(size, "free_symbols", ()), key=str):
                    found.setdefault(symbol, (name, axis))
        return {symbol: at for symbol, at in found.items() if symbol in self.program.symbols}

    @property
    def unbounded(self) -> list[Any]:
        """The dynamic sizes of inputs that have no maximum."""
        return [s for s in self.input_symbols if not self.program.symbols[s].high.is_Integer]

    @cached_property
    def units(self) -> Mapping[str, str]:
        """For each step, the op of the user's graph whose placement it takes.

        A tuple cannot cross a boundary, and neither should the float side of the user's own q/dq.
        """
        program, units = self.program, dict[str, str]()
        for step in program.steps:
            tied = step.op == GETITEM or step.base in ops.QUANTIZE
            # A scale that is chosen at run time is read last, and is made from the tensor itself.
            source = step.reads[-1] if tied and step.reads else None
            units[step.name] = units.get(source or "") or step.origin or step.name
        for step in program.steps:
            if step.base in ops.DEQUANTIZE and len(program.users[step.name]) == 1:
                units[step.name] = units[program.users[step.name][0].name]
        # A layer that `quantize_` has prepared chooses its input's grid itself.
        for choice in (step for step in program.steps if step.base == "choose_qparams_affine"):
            parts = [part.name for part in program.users[choice.name]]
            grid = list({user.name: None for part in parts for user in program.users[part]})
            if len(grid) == 2:
                units |= dict.fromkeys([choice.name, *parts, grid[0]], units[grid[1]])
        return units

    @cached_property
    def owners(self) -> Mapping[str, str]:
        """The unit of each op of the user's graph that computes something."""
        return {step.origin or step.name: self.units[step.name] for step in self.program.steps}

    @cached_property
    def steps(self) -> Mapping[str, list[Step]]:
        """The steps of each unit."""
        steps: dict[str, list[Step]] = {}
        for step in self.program.steps:
            steps.setdefault(self.units[step.name], []).append(step)
        return steps

    @cached_property
    def reads(self) -> Mapping[str, tuple[str, ...]]:
        """The units that each unit reads, with producers listed first."""
        reads: dict[str, tuple[str, ...]] = {}
        sources = {
            unit: {self.units[n]: None for s in steps for n in s.reads if n in self.units}
            for unit, steps in self.steps.items()
        }
        pending, waiting = list(reversed(sources)), set[str]()
        while pending:
            unit = pending.pop()
            if missing := [s for s in sources[unit] if s != unit and s not in reads]:
                if unit in waiting:
                    raise InputError(
                        f"The q/dq ops around {unit} tie it to an op that it feeds, so the model "
                        "cannot be cut. Bring the float model."
                    )
                waiting.add(unit)
                pending += [unit, *reversed(missing)]
            else:
                reads.setdefault(unit, tuple(source for source in sources[unit] if source != unit))
        return reads

    def operator(self, unit: str) -> str:
        """The bare name of what a unit does, apart from any q/dq steps that go with it."""
        steps = self.steps[unit]
        return next((step for step in steps if step.origin == unit), steps[0]).base

    def region(self, units: Collection[str]) -> Program:
        """These units alone. Whatever crosses a boundary is contiguous."""
        program = self.program.extract([step.name for unit in units for step in self.steps[unit]])
        inputs = map_leaves(dict(program.inputs), Spec, lambda s: replace(s, channels_last=False))
        return replace(program, inputs=inputs)


def foldable(step: Step) -> bool:
    """Whether it gives the same for the same arguments, in a shape that is known."""
    if any(step.find(Program)) or step.value is None:
        return False
    tags = getattr(aten_op(ops.resolve(step.op)), "tags", ())
    return not {torch.Tag.nondeterministic_seeded, torch.Tag.dynamic_output_shape} & set(tags)


class SourceModel:
    """The user's program as it was exported."""

    def __init__(self, exported: ExportedProgram, contents: Contents | None = None) -> None:
        self._exported = exported
        self.contents = contents or Contents(dict(lifted_tensors(exported).values()))
        self._captured = _capture(exported, self.contents, original=True)

    @property
    def program(self) -> Program:
        """With the outputs that the user sees."""
        program = self._captured.program
        return replace(program, outputs=program.outputs[len(self._captured.writes) :])

    def graph(self) -> Graph:
        return describe(self.program)

    def functional(self) -> FloatModel:
        model = self._captured
        # These check strides, which a boundary changes, and compute nothing.
        steps = [step for step in model.program.steps if step.base != "_assert_tensor_metadata"]
        program = replace(model.program, steps=tuple(steps))
        if simple := _out_of_place(program):
            model = replace(model, program=simple)
        else:
            model = self._retrace(replace(model, program=program))
        for step in model.program.steps:
            if step.base.startswith("auto_functionalized"):
                raise InputError(
                    f"{step.origin} calls {step.args[0]}, which writes to an argument, so the "
                    "model cannot be cut there. Have that operator return the new value instead."
                )
        steps = [step.mapped(torch.memory_format, _contiguous) for step in model.program.steps]
        program = replace(model.program, steps=tuple(steps)).returning(model.program.outputs)
        return replace(model, program=program, trees=_trees(self._exported))

    def _retrace(self, model: FloatModel) -> FloatModel:
        """Leaves writes through views, and to buffers, to torch's functionalization."""
        program, state = model.program, dict(model.state)
        names = {weight.key: name for name, weight in state.items()}

        def as_input(weight: Weight) -> Ref:
            name = names.setdefault(weight.key, f"state_{len(names)}")
            state[name] = weight
            return Ref(name)

        # Every use of a tensor must be one node, or a write would reach only one of them.
        steps = tuple(step.mapped(Weight, as_input) for step in program.steps)
        outputs = map_leaves(program.outputs, Weight, as_input)
        inputs = {name: weight.spec for name, weight in state.items()} | dict(program.inputs)
        shared = Program(inputs, steps, outputs, program.symbols)
        exported = Materializer(shared, self.contents).exported(state, model.writes)
        traced = _capture(exported.run_decompositions({}), self.contents, original=False)
        originals = program.by_name

        def restored(step: Step) -> Step:
            step = step.mapped(Weight, lambda weight: state.get(weight.name, weight))
            return replace(step, scope=originals[step.origin].scope) if step.origin else step

        steps = tuple(map(restored, traced.program.steps))
        return replace(traced, program=replace(traced.program, steps=steps))


def _capture(exported: ExportedProgram, contents: Contents, original: bool) -> FloatModel:
    written = [s.target or "" for s in exported.graph_signature.output_specs if s.kind in _WRITES]
    lifted = {path: (name, tensor) for name, (path, tensor) in lifted_tensors(exported).items()}
    program = Capture(contents, original=original).exported(exported, keep=frozenset(written))
    state = {lifted[p][0]: contents.add(lifted[p][1], p) for p in written if p in lifted}
    return FloatModel(program, state, tuple(lifted[p][0] if p in lifted else p for p in written))


def _out_of_place(program: Program) -> Program | None:
    """Swaps `relu_` for `relu` and so on, if no write can be seen other than by its own result.

    That is nearly every model, and keeps the ops that quantizers would meet in the stock flow.
    """
    steps: dict[str, Step] = {}
    for step in program.steps:
        if step.op.startswith("higher_order.") and step.base not in ("cond", "while_loop"):
            return None
        schema = schema_of(ops.resolve(step.op))
        if step.base.endswith("dropout_") and not step.args[2]:
            step = replace(step, op=step.op.replace("dropout_", "dropout"))  # it writes nothing
        elif schema and schema.is_mutable:
            twin = getattr(torch.ops.aten, step.base.removesuffix("_"), None)
            written = step.args[0]
            if not (
                step.base.endswith("_")
                and (schema.overload_name or "default") in (twin.overloads() if twin else ())
                and isinstance(written, Ref)
                and written.name in steps
                and written.name not in program.returned
                and not _aliases(steps[written.name])
                and program.users[written.name][-1] is step
                and not any(_aliases(steps[u.name]) for u in program.users[written.name][:-1])
                and _same_dtypes(program, step)
            ):
                return None
            step = replace(step, op=step.op.replace(step.base, step.base.removesuffix("_")))
        steps[step.name] = step
    return replace(program, steps=tuple(steps.values()))


def _aliases(step: Step) -> bool:
    """Whether the result may share memory with an input."""
    schema = schema_of(ops.resolve(step.op))
    if schema is None or "dropout" in step.base or step.base == "type_as":
        return True
    return any(result.alias_info for result in schema.returns)


def _same_dtypes(program: Program, step: Step) -> bool:
    specs = [program.values[name] for name in step.reads] + [w.spec for w in step.find(Weight)]
    return len({s.dtype for s in specs if isinstance(s, Spec) and s.dtype != torch.bool}) <= 1


def _contiguous(layout: torch.memory_format) -> torch.memory_format:
    """A layout changes no value. Each backend picks its own, from contiguous tensors."""
    return layout if layout == torch.preserve_format else torch.contiguous_format


def _trees(exported: ExportedProgram) -> tuple[str, str] | None:
    """Only a note in the `.pte`, whose methods take and return flat lists."""
    trees: Any = exported.call_spec
    plain = (None, tuple, list, dict)

    def portable(tree: pytree.TreeSpec) -> bool:
        return tree.type in plain and all(map(portable, tree.children()))

    if not all(tree and portable(tree) for tree in trees):
        return None
    return pytree.treespec_dumps(trees.in_spec), pytree.treespec_dumps(trees.out_spec)
