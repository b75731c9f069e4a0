"""The little that every adapter must give."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from hetq.backends.contract.options import BackendOptions, ObserverOptions, StaticOptions
from hetq.backends.contract.roles import (
    Explaining,
    Exporting,
    Installing,
    Lowering,
    Placing,
    Quantizing,
    Running,
)
from hetq.backends.contract.scheme import Scheme

if TYPE_CHECKING:
    from executorch.exir.backend.partitioner import Partitioner
    from torchao.quantization.pt2e.quantizer import Quantizer


class Backend(Installing, Placing, Quantizing, Lowering, Explaining, Running, Exporting, ABC):
    """An adapter for one ExecuTorch backend, with one choice of options and scheme.

    It needs a name, a title, schemes, a quantizer and a partitioner. Each base class is one
    optional role, all of whose members have defaults.

    hetq shows the quantizer and the partitioner one region as if it were the whole model, so
    neither needs any scoping. It asks for new ones for each region, in a worker process: they may
    raise, abort, hang or print. Import them inside the methods, so that an adapter that is not
    used costs nothing.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    schemes: ClassVar[Mapping[str, Scheme | str]]
    """By name, the default first. `"none"` names the one that changes nothing."""
    Options: ClassVar[type[BackendOptions]] = BackendOptions

    def __init__(self, options: Any, scheme: str) -> None:
        self.options = options
        self.scheme = scheme

    @abstractmethod
    def quantizer(self) -> Quantizer | None:
        """None leaves the region in float."""

    @abstractmethod
    def partitioner(self) -> Partitioner | None:
        """None leaves the region on portable kernels."""

    @property
    def numerics(self) -> Scheme:
        """The chosen scheme, as the options leave it."""
        scheme = self.scheme_named(self.scheme)
        one_scale = isinstance(self.options, StaticOptions) and not self.options.per_channel
        if one_scale and scheme.static_type and scheme.granularity == "channel":
            return replace(scheme, granularity="tensor")
        return scheme

    @property
    def recoveries(self) -> dict[str, bool]:
        """By option, whether each way to win back accuracy that suits the scheme is on."""
        options, scheme, found = self.options, self.numerics, {}
        if isinstance(options, ObserverOptions):
            if (bits := scheme.weight_bits or 32) <= 8:
                usual = "compensated" if bits <= 4 else "nearest"
                found["rounding"] = (options.rounding or usual) == "compensated"
            if scheme.is_narrow:
                free = self.takes_float and not options.observer
                found["equalize"] = free if options.equalize is None else options.equalize
        return found

    # A scheme may also be a bare description, with these two tables to say the rest.
    activations: ClassVar[Mapping[str, str]] = {}
    """`Scheme.static_type`, by name."""
    dynamic_schemes: ClassVar[Mapping[str, str]] = {}
    """`Scheme.dynamic_form`, by name."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Fills the tables from the values, so that a subclass may use either form."""
        super().__init_subclass__(**keywords)
        own = vars(cls).get("schemes")
        values = {n: s for n, s in own.items() if isinstance(s, Scheme)} if own else {}
        for table, field in (("activations", "static_type"), ("dynamic_schemes", "dynamic_form")):
            if own and values and table not in vars(cls):
                entries = {name: getattr(cls, table).get(name) for name in own}
                entries |= {name: getattr(scheme, field) for name, scheme in values.items()}
                setattr(cls, table, {name: entry for name, entry in entries.items() if entry})

    @classmethod
    def scheme_named(cls, name: str) -> Scheme:
        """As a value, in whichever form it was declared."""
        declared = cls.schemes[name]
        scheme = declared if isinstance(declared, Scheme) else Scheme(declared)
        if static := cls.activations.get(name):
            scheme = replace(scheme, activations=static, dynamic=False)
        return replace(scheme, dynamic_form=cls.dynamic_schemes.get(name))
