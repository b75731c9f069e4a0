"""The base of backends that lower to kernels of their own, and not to a delegate."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from hetq.backends.contract.backend import Backend

if TYPE_CHECKING:
    from torch import fx


class KernelBackend(Backend):
    """It has Edge passes in place of a partitioner.

    hetq gives the passes each run of ops that `why_not` lets through, and an op is taken if all
    that they make of it `is_kernel`. A run counts as one delegate until the `.pte` is written,
    where its kernels are instructions like any other. With `runs_on = "reference"`, the host runs
    the kernels' own implementations in torch, so there is no `run` to write.
    """

    library: ClassVar[str]
    """The module whose import registers the kernels' operators with torch."""

    @abstractmethod
    def passes(self) -> Any:
        """What the stock flow gives to `EdgeProgramManager.transform`."""

    @abstractmethod
    def is_kernel(self, node: fx.Node) -> bool:
        """Whether a node that the passes made or kept runs as the backend means it to."""

    def preserved_ops(self) -> Sequence[Any]:
        """The ATen operators that must reach the passes whole."""
        return ()

    def why_not(self, node: fx.Node) -> str | None:
        """Why an Edge node must be kept from the passes, as a clause that can follow "because"."""
        return None

    def partitioner(self) -> None:
        return None

    def explain(self, said: str, op: str) -> str | None:
        return said
