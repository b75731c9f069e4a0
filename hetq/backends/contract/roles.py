"""The optional roles of an adapter. `Backend` inherits each with its defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from hetq.backends.contract.compiled import DelegateCode, Log, Stencil
from hetq.backends.contract.options import ObserverOptions, StaticOptions
from hetq.backends.contract.recipe import Call

if TYPE_CHECKING:
    from executorch.exir import EdgeCompileConfig
    from torch import Tensor, fx
    from torch.export import ExportedProgram
    from torchao.quantization.pt2e.quantizer import QuantizationSpec

    from hetq.results.result import Load


class Installing:
    """What it needs of this machine, and what a user should know of it."""

    packages: ClassVar[Sequence[str]] = ()
    """The distributions that its results depend on, by pip's names. Subclasses add to these."""
    note: ClassVar[str] = ""
    """What a user should know before relying on it."""
    deployable: ClassVar[bool] = True
    """False if no real compiler is behind it. hetq then simulates it, and writes no `.pte`."""
    overhead: ClassVar[float] = 0
    """Seconds that any region may take, beyond hetq's own allowance, before it counts as hung."""

    @classmethod
    def missing(cls) -> str | None:
        """What must be installed before it can be used here, and how."""
        return None

    @classmethod
    def note_here(cls) -> str:
        """`note`, with whatever depends on this machine. If it changes, no old result is used."""
        return cls.note


class Placing:
    """Which ops and tensors it can be given."""

    takes_float: ClassVar[bool] = False
    """Whether it can run an op that is not quantized."""
    takes_moves_alone: ClassVar[bool] = True
    """Whether it makes a delegate of ops that only reshape."""
    passes_integers: bool = True
    """Whether a delegate can take and give quantized tensors. An instance may set its own."""
    takes_any_grid: ClassVar[bool] = False
    """Whether an input may have any scale and zero point, so that a producer's can be adopted."""
    takes_outliers: ClassVar[bool] = False
    """Whether 16 bits will do for masks, and for norms of extreme outliers, once hetq has rewritten
    them. That needs `where`, and either `has_norm_kernels` or `amax`, `abs` and `reciprocal`."""
    has_norm_kernels: ClassVar[bool] = False
    """Whether a quantized norm is one kernel, which does not round its squares to a grid."""
    never_takes: ClassVar[frozenset[str]] = frozenset()
    """Operators that it neither quantizes nor runs. A long region is cut at them."""


class Quantizing:
    """How its quantizer is driven, and changes to the graph around a known fault."""

    options: Any
    folds_weights: ClassVar[bool] = True
    """Whether it wants weights as integers: `fold_quantize` of `convert_pt2e`."""
    quantizes_bodies: ClassVar[bool] = False
    """Whether its quantizer is to see the bodies of `cond` and `while_loop` too."""
    scales_rows: ClassVar[bool] = False
    """Whether run-time quantization gives each row of a linear layer's input its own scale."""

    def widen(self, quantizer: Any, chosen: Callable[[fx.Node], bool]) -> None:
        """Makes its 8-bit quantizer give 16-bit activations to the nodes that are `chosen`."""
        raise NotImplementedError(f"{type(self).__name__} has `WideningOptions`, but no `widen`")

    def rewrite(self, module: fx.GraphModule) -> list[tuple[fx.Node, str]]:
        """Like `repair`, but on the float graph, before the quantizer sees it."""
        return []

    def adjust(self, spec: QuantizationSpec, constant: bool) -> QuantizationSpec:
        """The spec to use for one that the quantizer gave a weight or an activation."""
        options = self.options
        if constant or not isinstance(options, ObserverOptions):
            return spec
        from hetq.backends.contract.tuning import tuned

        symmetric = isinstance(options, StaticOptions) and options.symmetric
        return tuned(spec, options.observer, options.percentile, symmetric)

    def repair(self, quantized: fx.GraphModule) -> list[tuple[fx.Node, str]]:
        """Rewrites what the backend is known to miscompile. Returns what it did, by node."""
        return []


class Lowering:
    """The steps of its flow around the partitioner, if it has more than `to_edge` and that.

    partitioner = partitioner()
    with context():
        program = before_edge(program)
        edge = to_edge_transform_and_lower(
            program, edge_passes(program), [partitioner], compile_config=compile_config()
        )
        after_lowering(edge.exported_program())

    One instance lowers one region, so a step may leave a note for a later one.
    """

    method = "forward"
    """The region's method in the `.pte`, for an SDK that writes that name into its code."""

    def context(self) -> AbstractContextManager[Any]:
        """Holds what the SDK needs while it lowers, and undoes what it does to the process."""
        return nullcontext()

    def before_edge(self, program: ExportedProgram) -> ExportedProgram:
        """Runs its export passes on the quantized ATen program, which it may change in place."""
        return program

    def edge_passes(self, program: ExportedProgram) -> Sequence[Any] | None:
        """The passes to run before partitioning. `program` is what `before_edge` gave."""
        return None

    def compile_config(self) -> EdgeCompileConfig | None:
        """None is ExecuTorch's default, with the verifier off."""
        return None

    def after_lowering(self, program: ExportedProgram) -> None:
        """Mends the lowered program in place.

        Each delegate's `original_module` is run as its simulation, so q/dq nodes that the passes
        folded away must be put back in it. The ends must have the types that the region's had.
        """

    def stencil(self, code: DelegateCode, weights: Mapping[str, Tensor]) -> Stencil | None:
        """Lets a repeated layer be lowered once, if the code's weights can be exchanged."""
        return None

    @classmethod
    def own_steps(cls) -> frozenset[str]:
        """The names of those that it overrides."""
        steps = "context", "before_edge", "edge_passes", "compile_config", "after_lowering"
        return frozenset(s for s in steps if getattr(cls, s) is not getattr(Lowering, s))


class Explaining:
    """Why it turns an op down."""

    def logging_to(self, log: Log) -> AbstractContextManager[Any]:
        """A context, entered while a region is lowered, in which the backend fills `log`.

        It needs none if its partitioner keeps a list of them, named `rejections`.
        """
        return nullcontext()

    def supports(self, node: fx.Node) -> bool | None:
        """Whether it has this Edge node's operator at all. Explains a silent rejection."""
        return None

    def explain(self, said: str, op: str) -> str | None:
        """Plain words for one of its rejections, as a clause that can follow "because"."""
        return None


class Running:
    """How the host runs what it compiles, and what that costs on the device."""

    runs_on: ClassVar[Literal["runtime", "emulator", "reference"] | None] = None
    """How the host runs a delegate: in ExecuTorch's runtime, natively or over an emulator of the
    device, or through `run`, or not at all. Only the first is ever timed."""
    runs_its_own_bytes: ClassVar[bool] = True
    """False if `run` needs what `Log.runnable` held."""
    on_cpu: ClassVar[bool] = False
    """Whether it runs on the device's CPU: the plan's figures for that apply, and no transfers."""

    def load_emulator(self) -> None:
        """Called before the runtime loads a delegate, if `runs_on` is `"emulator"`."""

    def run(self, code: DelegateCode, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Runs compiled bytes, if `runs_on` is `"reference"`."""
        raise NotImplementedError(f"{type(self).__name__} has no reference model")

    def cost(self, ops: Sequence[Load]) -> float | None:
        """The seconds that a delegate of these ops takes on the device. None if it cannot tell."""
        return None


class Exporting:
    """How an exported script lowers for it without the adapter."""

    environment: ClassVar[Mapping[str, str]] = {}
    """Variables that a script sets before it imports the SDK."""

    def recipe(self) -> Call | None:
        """The call that makes its partitioner, or its passes. With none, the adapter is copied."""
        return None
