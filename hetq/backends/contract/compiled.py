"""What a backend makes of a region, and what it says while it does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import fx

    from hetq.results.result import Estimate, Rescale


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
    method: str = "forward"
    """The method that it was compiled for."""
    pte: Callable[[], bytes] | None = None
    """Given to `Backend.run`: makes a program of this delegate alone, with the same arguments."""


@dataclass(frozen=True)
class Stencil:
    """A delegate's code, with holes where some of its weights were."""

    weights: frozenset[str]
    stamp: Callable[[Mapping[str, Any]], DelegateCode | None]
    """Gives just what compiling with other values for those weights would, or else None."""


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
