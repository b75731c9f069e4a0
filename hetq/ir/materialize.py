"""Programs to the FX graphs that quantizers, partitioners and the emitter take."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import count, zip_longest
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as sig
from torch.fx.experimental.symbolic_shapes import ShapeEnv, compute_unbacked_bindings

from hetq.ir import ops
from hetq.ir.origin import module_stack
from hetq.ir.program import Compiled, Program, Ref, Spec, Step, Weight
from hetq.ir.tensors import Contents
from hetq.trees import leaves, map_leaves
from hetq.upstream import inference, shapes
from hetq.upstream.torch_names import FakeTensorMode, TrainingIRVerifier, pytree


class Materializer:
    """Builds one graph of a program, with fake values of its own and without tracing.

    Each use of a weight gets its own node, so a backend may rewrite it for that use alone.
    `compiled` makes the module of a delegate call, given a function that makes its fake outputs.
    """

    def __init__(
        self,
        program: Program,
        contents: Contents,
        compiled: Callable[[Compiled, Callable[[], Any]], torch.nn.Module] | None = None,
    ) -> None:
        self._program = program
        self._contents = contents
        self._compiled = compiled
        self._env = ShapeEnv()
        for symbol, bounds in program.symbols.items():
            shapes.declare(self._env, symbol, bounds.low, bounds.high, bounds.example)
        self._mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self._lifted: dict[str, torch.Tensor] = {}
        self._renamed: dict[sympy.Symbol, sympy.Expr] = {}
        """A size that depends on the data gets a new symbol each time that its op is run."""

    def module(self) -> fx.GraphModule:
        """With weights as attributes, as quantizers take it."""
        return self._build(self._program, lift=False)

    def exported(
        self,
        state: Mapping[str, Weight] = {},
        writes: Sequence[str] = (),
        trees: tuple[pytree.TreeSpec, pytree.TreeSpec] | None = None,
        verifiers: list[Any] | None = None,
    ) -> ExportedProgram:
        """With weights as inputs, as ExecuTorch takes it.

        The inputs in `state` are buffers. The first outputs are new values of the inputs `writes`.
        """
        module = self._build(self._program, lift=True)
        tensors = self._lifted | {name: self._contents[w.key] for name, w in state.items()}
        inputs = [_input(node, tensors) for node in module.graph.find_nodes(op="placeholder")]
        results: Any = module.graph.output_node().args[0]
        returned = len(results) - len(writes)
        outputs = [_output(result, name, state) for result, name in zip_longest(results, writes)]
        in_tree, out_tree = trees or (
            pytree.tree_structure(((0,) * (len(inputs) - len(tensors)), {})),
            pytree.tree_structure((0,) * returned),
        )
        return ExportedProgram(
            root=module,
            graph=module.graph,
            graph_signature=sig.ExportGraphSignature(inputs, outputs),
            state_dict=tensors,
            range_constraints={
                symbol: shapes.value_range(bounds.low, bounds.high)
                for symbol, bounds in self._program.symbols.items()
            },
            module_call_graph=[ModuleCallEntry("", ModuleCallSignature([], [], in_tree, out_tree))],
            verifiers=verifiers or [TrainingIRVerifier],
        )

    def for_every_size(self) -> AbstractContextManager[None]:
        """To be entered while the graph is run on fake values."""
        return shapes.for_every_size() if self._program.symbols else nullcontext()

    def check_sizes(self) -> None:
        """Raises if something done with the graph has fixed or limited a dynamic size."""
        for symbol, bounds in self._program.symbols.items():
            if self._env.replace(symbol).is_number:
                raise ValueError(f"it fixes the dynamic size {symbol} at the example's value")
            if bounds.example and (most := self._env.var_to_range[symbol].upper) < bounds.high:
                raise ValueError(f"it limits the dynamic size {symbol} to {most}")

    def _fake(self, value: Any) -> Any:
        def tensor(spec: Spec | torch.Tensor) -> torch.Tensor:
            if isinstance(spec, torch.Tensor):  # a model to copy, strides and all
                return inference.empty(self._mode, spec.shape, spec.stride(), spec.dtype)
            layout = torch.channels_last if spec.channels_last else torch.contiguous_format
            with self._mode:
                return torch.empty(self._fake(spec.shape), dtype=spec.dtype, memory_format=layout)

        value = map_leaves(value, sympy.Basic, lambda expr: shapes.symbolic(self._env, expr))
        return map_leaves(value, (Spec, torch.Tensor), tensor)

    def _build(self, program: Program, lift: bool) -> fx.GraphModule:
        graph, root = fx.Graph(), torch.nn.Module()
        nodes = {name: graph.placeholder(name) for name in program.inputs}
        for name, node in nodes.items():
            node.target = node.name
            node.meta["val"] = self._fake(program.inputs[name])
        first = next(iter(nodes.values()), None)
        numbers = count()

        def weight(weight: Weight) -> fx.Node:
            name = f"hetq_weight_{next(numbers)}"
            tensor = self._contents[weight.key] if lift else self._contents.lend(weight.key)
            if weight.parameter:
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            if lift:
                self._lifted[name] = tensor
                with graph.inserting_before(first):
                    node = graph.placeholder(name)
            else:
                keep: Any = root.register_parameter if weight.parameter else root.register_buffer
                keep(name, tensor)
                node = graph.get_attr(name)
            node.meta.update(val=self._fake(weight.spec), weight_name=weight.name)
            return node

        def attribute(module: torch.nn.Module, prefix: str) -> fx.Node:
            name = f"{prefix}_{next(numbers)}"
            root.add_module(name, module)
            return graph.get_attr(name)

        def argument(leaf: Ref | Weight | Program | Compiled, step: Step | None = None) -> fx.Node:
            if isinstance(leaf, Ref):
                return nodes[leaf.name]
            if isinstance(leaf, Weight):
                return weight(leaf)
            if isinstance(leaf, Program):
                return attribute(self._build(leaf, lift=False), "submodule")
            assert self._compiled and step
            given = map_leaves(step.args[1:], Ref, lambda ref: nodes[ref.name].meta["val"])
            for stored, actual in zip(leaf.body.inputs.values(), given, strict=False):
                self._learn_sizes(stored, actual)
            value = self._with_new_sizes(step.value)
            return attribute(self._compiled(leaf, lambda: self._fake(value)), "lowered_module")

        for step in program.steps:
            args, kwargs = map_leaves(
                (step.args, step.kwargs),
                (Ref, Weight, Program, Compiled),
                lambda leaf, step=step: argument(leaf, step),  # type: ignore[misc]
            )
            node = graph.create_node("call_function", ops.resolve(step.op), args, kwargs, step.name)
            node.meta["nn_module_stack"] = module_stack(step)
            node.meta["torch_fn"] = (step.name, f"OpOverload.{step.base}")
            if step.custom:
                node.meta["custom"] = dict(step.custom)
            with self.for_every_size():
                self._infer(node, step)
            nodes[step.name] = node
        results = map_leaves(program.outputs, (Ref, Weight), argument)
        graph.output(results).meta["val"] = map_leaves(results, fx.Node, lambda n: n.meta["val"])
        return fx.GraphModule(root, graph)

    def _infer(self, node: fx.Node, step: Step) -> None:
        """Runs the op on fake values, since a cut changes strides and q/dq nodes have none yet."""
        if step.op.startswith("higher_order."):
            node.meta["val"] = self._fake(self._with_new_sizes(step.value))
            return
        args, kwargs = map_leaves((node.args, node.kwargs), fx.Node, lambda n: n.meta["val"])
        try:
            node.meta["val"] = inference.infer(node.target, args, kwargs, self._mode)
        except (RuntimeError, ValueError):
            if step.base not in ("view", "_unsafe_view"):
                raise
            node.target = torch.ops.aten.reshape.default
            node.meta["val"] = inference.infer(node.target, args, kwargs, self._mode)
        if bindings := compute_unbacked_bindings(self._env, node.meta["val"]):
            node.meta["unbacked_bindings"] = bindings
        if self._program.symbols:
            self._learn_sizes(step.value, node.meta["val"])

    def _learn_sizes(self, stored: Any, actual: Any) -> None:
        for old, new in zip(leaves(stored), leaves(actual), strict=False):
            sizes = (
                zip(old.shape, new.shape, strict=False)
                if isinstance(old, Spec) and torch.is_tensor(new)
                else [(old, new)]
            )
            for size, found in sizes:
                if shapes.depends_on_data(size) and isinstance(found, torch.SymInt):
                    self._renamed[size] = found.node.expr

    def _with_new_sizes(self, value: Any) -> Any:
        def renamed(leaf: Spec | sympy.Basic) -> Any:
            if isinstance(leaf, Spec):
                return replace(leaf, shape=self._with_new_sizes(leaf.shape))
            return leaf.xreplace(self._renamed)

        return map_leaves(value, (Spec, sympy.Basic), renamed) if self._renamed else value


def _input(node: fx.Node, lifted: Mapping[str, torch.Tensor]) -> sig.InputSpec:
    if node.name not in lifted:
        return sig.InputSpec(sig.InputKind.USER_INPUT, _argument(node), None)
    if isinstance(lifted[node.name], torch.nn.Parameter):
        return sig.InputSpec(sig.InputKind.PARAMETER, _argument(node), node.name)
    return sig.InputSpec(sig.InputKind.BUFFER, _argument(node), node.name, persistent=True)


def _output(node: Any, written: str | None, state: Mapping[str, Weight]) -> sig.OutputSpec:
    kinds = sig.OutputKind
    write = kinds.BUFFER_MUTATION if written in state else kinds.USER_INPUT_MUTATION
    return sig.OutputSpec(kinds.USER_OUTPUT if written is None else write, _argument(node), written)


def _argument(node: Any) -> Any:
    if not isinstance(node, fx.Node):
        return sig.ConstantArgument("", node)
    kinds = {
        torch.Tensor: sig.TensorArgument,
        torch.SymInt: sig.SymIntArgument,
        torch.SymFloat: sig.SymFloatArgument,
        torch.SymBool: sig.SymBoolArgument,
    }
    value = node.meta["val"]
    kind = next((made for held, made in kinds.items() if isinstance(value, held)), None)
    return kind(node.name) if kind else sig.ConstantArgument(node.name, value)
