"""XNNPACK's flow, as its tutorial has it."""

import sys

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from nets import SAMPLES, Plain, quantized, write, xnnpack_quantizer

quantizer, config = xnnpack_quantizer()
program = torch.export.export(quantized(Plain(), quantizer.set_global(config)), SAMPLES[0])
write(to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]))
print(__name__, sys.argv[1:], torch.rand(1).item())
print([node.meta["nn_module_stack"] for node in program.graph.nodes if "linear" in node.name])
sys.exit(int(sys.argv[-1]) if sys.argv[1:] else 0)
