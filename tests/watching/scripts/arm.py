"""Arm's own flow for an Ethos-U55."""

import torch
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import to_edge_transform_and_lower
from nets import SAMPLES, Unusual, quantized, write

spec = EthosUCompileSpec("ethos-u55-128", memory_mode="Shared_Sram")
quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
program = torch.export.export(quantized(Unusual(), quantizer), SAMPLES[0])
write(to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)]))
