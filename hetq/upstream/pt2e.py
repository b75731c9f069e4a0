"""What torchao's `prepare_pt2e` and `prepare_qat_pt2e` do, but do not tell a quantizer."""

import traceback

from torch import fx
from torchao.quantization.pt2e import utils
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e


def preparing_for_qat() -> bool:
    """Whether the quantizer that asks was called by `prepare_qat_pt2e`."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code is prepare_qat_pt2e.__code__ for frame in frames)


def fold_batch_norms(module: fx.GraphModule) -> None:
    """As `prepare_pt2e` does, before any quantizer sees the graph."""
    utils._fuse_conv_bn_(module)
