"""The base of backends that hetq can quantize for and simulate, but not compile for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hetq.backends.contract.backend import Backend

if TYPE_CHECKING:
    from torch import fx


class SimulatedBackend(Backend):
    """It takes the ops that its quantizer quantizes, but for those that `why_not` turns down."""

    deployable = False

    def why_not(self, node: fx.Node) -> str | None:
        return None

    def partitioner(self) -> Any:
        from hetq.backends.op_lists import HetqNotDeployable, OpListPartitioner

        return OpListPartitioner(HetqNotDeployable, self.why_not)

    def explain(self, said: str, op: str) -> str | None:
        return said
