"""What hetq needs to know of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

if TYPE_CHECKING:
    from executorch.exir.backend.partitioner import Partitioner
    from torch import Tensor, fx
    from torchao.quantization.pt2e.quantizer import QuantizationSpec, Quantizer

    from hetq.result import Estimate, Load, Rescale


class BackendOptions(BaseModel):
    """The base of a backend's options. The GUI makes its form from the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class ObserverOptions(BackendOptions):
    """With these, a target can choose its observer, whatever its quantizer."""

    observer: Literal["min-max", "histogram", "percentile"] | None = None
    """How the range of an activation is chosen. Left out, the quantizer's own way."""
    percentile: float = Field(99.99, gt=50, le=100)
    """Where the percentile observer clips each tail."""


class StaticOptions(ObserverOptions):
    """And its grids. `Backend.quantizer` must heed `per_channel`; hetq applies the rest."""

    symmetric: bool = False
    """Whether to centre the grid of every activation on zero."""
    per_channel: bool = True
    """Whether weights have a scale for each output channel, or else one for the tensor."""


@dataclass(frozen=True)
class DelegateCode:
    """What a backend compiled for one delegate."""

    backend_id: str
    processed: bytes
    compile_specs: Sequence[Any]
    named_data: Any = None
    scratch_specs: Sequence[Any] = ()
    runnable: bytes | None = None
    """What `Log.runnable` held for `processed`."""
    pte: Callable[[], bytes] | None = None
    """Given to `Backend.run`: makes a program of this delegate alone, with the same arguments."""


@dataclass
class Log:
    """What a backend tells hetq while one region is lowered."""

    rejections: list[tuple[fx.Node, str]] = field(default_factory=list)
    """Nodes that the partitioner turned down, each with its words."""
    runnable: dict[bytes, bytes] = field(default_factory=dict)
    """For compiled bytes that the host cannot run, an earlier form of them that it can."""
    rescales: dict[bytes, tuple[Rescale, ...]] = field(default_factory=dict)
    """For compiled bytes, the rescales that the backend put in them."""
    estimates: dict[bytes, Estimate] = field(default_factory=dict)
    """For compiled bytes, what the compiler expects them to cost on the device."""


class Backend(ABC):
    """An adapter for one ExecuTorch backend, with one choice of options and scheme.

    hetq shows the quantizer and the partitioner one region as if it were the whole model, so
    neither needs any scoping. It asks for new ones for each region, in a worker process: they may
    raise, abort, hang or print. Import them inside the methods, so that an adapter that is not
    used costs nothing.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    schemes: ClassVar[Mapping[str, str]]
    """A description for each quantization scheme's name. The first is the default."""
    activations: ClassVar[Mapping[str, str]] = {}
    """The integer type of each scheme whose activations are statically quantized."""
    dynamic_schemes: ClassVar[Mapping[str, str]] = {}
    """For a static scheme, one with its weights that quantizes activations at run time."""
    Options: ClassVar[type[BackendOptions]] = BackendOptions
    runs_on: ClassVar[Literal["runtime", "reference"] | None] = None
    """How the host runs a delegate: in ExecuTorch's runtime, through `run`, or not at all."""
    runs_its_own_bytes: ClassVar[bool] = True
    """False if `run` needs what `Log.runnable` held."""
    note: ClassVar[str] = ""
    """What a user should know before relying on it."""
    takes_float: ClassVar[bool] = False
    """Whether it can run an op that is not quantized."""
    takes_any_grid: ClassVar[bool] = False
    """Whether an input may have any scale and zero point, so that a producer's can be adopted."""
    passes_integers: ClassVar[bool] = True
    """Whether a delegate can take and give quantized tensors, and not only floats."""
    quantizes_bodies: ClassVar[bool] = False
    """Whether its quantizer is to see the bodies of `cond` and `while_loop` too."""
    takes_moves_alone: ClassVar[bool] = True
    """Whether it makes a delegate of ops that only reshape."""
    scales_rows: ClassVar[bool] = False
    """Whether run-time quantization gives each row of a linear layer's input its own scale."""
    on_cpu: ClassVar[bool] = False
    """Whether it runs on the device's CPU: the plan's figures for that apply, and no transfers."""
    folds_weights: ClassVar[bool] = True
    """Whether it wants weights as integers: `fold_quantize` of `convert_pt2e`."""
    overhead: ClassVar[float] = 0
    """Seconds that any region may take, beyond hetq's own allowance, before it counts as hung."""
    deployable: ClassVar[bool] = True
    """False if no real compiler is behind it. hetq then simulates it, and writes no `.pte`."""

    def __init__(self, options: Any, scheme: str) -> None:
        self.options = options
        self.scheme = scheme

    @classmethod
    def missing(cls) -> str | None:
        """What must be installed before it can be used here, and how."""
        return None

    @classmethod
    def note_here(cls) -> str:
        """`note`, with whatever depends on this machine. If it changes, no old result is used."""
        return cls.note

    @abstractmethod
    def quantizer(self) -> Quantizer | None:
        """None leaves the region in float."""

    @abstractmethod
    def partitioner(self) -> Partitioner | None:
        """None leaves the region on portable kernels."""

    @property
    def tuning(self) -> dict[str, Any]:
        """The options that `adjust` applies, as plain values that a reproducer can hold."""
        options = self.options
        symmetric = isinstance(options, StaticOptions) and options.symmetric
        if not (isinstance(options, ObserverOptions) and (options.observer or symmetric)):
            return {}
        return {
            "observer": options.observer,
            "percentile": options.percentile,
            "symmetric": symmetric,
        }

    def adjust(self, spec: QuantizationSpec, constant: bool) -> QuantizationSpec:
        """The spec to use for one that the quantizer gave a weight or an activation."""
        if constant or not self.tuning:
            return spec
        from hetq.backends.tuning import tuned

        return tuned(spec, **self.tuning)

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

    def rewrite(self, module: fx.GraphModule) -> list[tuple[fx.Node, str]]:
        """Like `repair`, but on the float graph, before the quantizer sees it."""
        return []

    def repair(self, quantized: fx.GraphModule) -> list[tuple[fx.Node, str]]:
        """Rewrites what the backend is known to miscompile. Returns what it did, by node."""
        return []

    def cost(self, ops: Sequence[Load]) -> float | None:
        """The seconds that a delegate of these ops takes on the device. None if it cannot tell."""
        return None

    def run(self, code: DelegateCode, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Runs compiled bytes, if `runs_on` is `"reference"`."""
        raise NotImplementedError(f"{self.name} has no reference model")
