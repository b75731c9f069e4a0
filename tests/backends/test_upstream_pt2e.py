"""These fail if torchao changes what `hetq.upstream.pt2e` relies on."""

import torch
from support import norm
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from hetq.upstream.pt2e import fold_batch_norms, preparing_for_qat


def test_a_quantizer_can_tell_qat_from_calibration():
    answers = []

    class Asking(Quantizer):
        def annotate(self, model):
            answers.append(preparing_for_qat())

        def validate(self, model):
            pass

    program = torch.export.export(nn.Linear(2, 2), (torch.randn(1, 2),))
    for prepare in (prepare_pt2e, prepare_qat_pt2e):
        prepare(program.module(), Asking())
    assert answers == [False, True]


def test_a_batch_norm_folds_into_its_convolution():
    layers, x = nn.Sequential(nn.Conv2d(2, 2, 1), norm(2)).eval(), torch.randn(1, 2, 3, 3)
    wanted, module = layers(x), torch.export.export(layers, (x,)).module()
    fold_batch_norms(module)
    assert "batch_norm" not in module.code
    torch.testing.assert_close(module(x), wanted)
