"""By hand: Arm's quantizer for `npu`, XNNPACK's for `host`, and chained partitioners."""

import sys

import torch
from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from nets import SAMPLES, quantized, write, xnnpack_quantizer
from torch import nn
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer


class Npu(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(3, 4, 1) for _ in range(3))

    def forward(self, x):
        rectified = self.a(x).relu()  # dropped-relu
        return torch.cat([rectified, self.b(x)], 1), self.c(x)  # arm-cat


class Host(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        return self.conv(x)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.npu, self.host, self.tail = Npu(), Host(), nn.Linear(4, 4)

    def forward(self, x):
        features, extra = self.npu(x)
        pooled = nn.functional.max_pool2d(self.host(features), 2)  # decomposed-pool
        return self.tail(pooled), extra.trunc()  # after-the-boundary


def in_host(node):
    return node.op != "call_function" or "host" in str(node.meta.get("nn_module_stack"))


spec = TosaCompileSpec("TOSA-1.0+INT")
arm = TOSAQuantizer(spec).set_module_name("npu", get_symmetric_quantization_config())
xnnpack, config = xnnpack_quantizer()
xnnpack.set_global(config).set_filter_function(in_host)
both = ComposableQuantizer([xnnpack, arm])
program = torch.export.export(quantized(Mixed(), both), SAMPLES[0])
chain = [TOSAPartitioner(spec), XnnpackPartitioner()]
write(
    to_edge_transform_and_lower(
        program, partitioner=chain[::-1] if "cpu-first" in sys.argv else chain
    )
)
