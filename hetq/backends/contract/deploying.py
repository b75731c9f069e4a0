"""The role of an adapter whose programs depend on the device around it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from hetq.ir.interpret import Interpreter
    from hetq.ir.program import Step


class Deploying:
    """An optional second base class of an adapter. Every member has a default."""

    bare_metal: ClassVar[bool] = False
    """Whether its CPU is a microcontroller, which computes in SRAM and reads a `.pte` in flash."""

    dynamic_drawback: ClassVar[str] = ""
    """What dynamic sizes cost on the device, as a clause."""

    @classmethod
    def implied(
        cls, options: Mapping[str, Any], beside: Collection[str], dynamic: bool
    ) -> Mapping[str, Any]:
        """Options that follow from the plan's other backends, or from the model's dynamic sizes.

        The target's own options and its device's come first.
        """
        return {}

    @classmethod
    def files(cls, options: Any) -> Sequence[Path]:
        """Those that the options name. If one changes, no old result is used."""
        return ()

    def conversion(self, step: Step) -> Step:
        """A step outside the delegates, with this backend's own kernel if it is a q/dq step."""
        return step

    def half_arithmetic(self) -> type[Interpreter] | None:
        """Computes a delegate as a core with native 16-bit floats does, if that differs."""
        return None


def deploying(kind: type) -> type[Deploying]:
    """The adapter's class, or the defaults if it does not have the role."""
    return kind if issubclass(kind, Deploying) else Deploying
