"""The models and the steps that the scripts share. It knows nothing of hetq."""

import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

torch.manual_seed(0)
SAMPLES = [(torch.randn(1, 3, 8, 8),) for _ in range(4)]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(6, 5)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        x = x.cumsum(1)  # plain-cumsum
        return self.head(x)  # plain-head


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.first(x).relu()
        x = x.trunc()  # arm-lacks
        x = x.erf()  # hexagon-lacks
        return self.second(x)


def quantized(model, quantizer, samples=SAMPLES):
    prepared = prepare_pt2e(torch.export.export(model.eval(), samples[0]).module(), quantizer)
    for sample in samples:
        prepared(*sample)
    return convert_pt2e(prepared)


def xnnpack_quantizer():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    return xnnpack.XNNPACKQuantizer(), xnnpack.get_symmetric_quantization_config(True)


def write(edge, path="model.pte"):
    with open(path, "wb") as file:  # noqa: PTH123
        edge.to_executorch().write_to_file(file)
