"""The word that Arm's quantizers leave on a node for Arm's passes."""

from executorch.backends.arm._passes import FoldAndAnnotateQParamsPass
from torch import fx


def is_quantized(node: fx.Node) -> bool:
    """Whether the passes will fold the q/dq nodes around it into it."""
    return FoldAndAnnotateQParamsPass.is_foldable(node)
