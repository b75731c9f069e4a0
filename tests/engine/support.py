"""Small models, plans, and ways to check a program that do not go through hetq."""

from concurrent.futures import Executor

import torch
from executorch.runtime import Runtime
from torch import nn

import executorch.kernels.quantized  # noqa: F401  # isort: skip

from hetq.compile.job import Lower
from hetq.jobs.pool import shared_workers

TARGETS = {
    "cpu": {"backend": "xnnpack", "quantization": "int8"},
    "cpu2": {"backend": "xnnpack", "quantization": "int8"},
    "dynamic": {"backend": "xnnpack", "quantization": "int8-dynamic"},
    "float": {"backend": "xnnpack", "quantization": "none"},
    "plain": {"backend": "portable"},
    "u85": {"backend": "ethos-u", "options": {"target": "ethos-u85-256"}},
    "u65": {"backend": "ethos-u", "options": {"target": "ethos-u65-256"}},
    "u55": {"backend": "ethos-u", "options": {"target": "ethos-u55-128"}},
    "u85_16": {"backend": "ethos-u", "quantization": "a16w8"},
    "tosa": {"backend": "tosa"},
    "tosa16": {"backend": "tosa", "quantization": "a16w8"},
}


def plan(default="cpu", **rules):
    """`plan("cpu", u85=["block"])` puts those modules on `u85`."""
    listed = [{"target": target, "modules": modules} for target, modules in rules.items()]
    return {"targets": TARGETS, "default": default, "rules": listed}


class Net(nn.Module):
    """A module from a function of itself and its inputs, and its parts by name."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.running_mean, layer.bias.data):
        tensor.normal_(0, 0.3)
    for tensor in (layer.running_var, layer.weight.data):
        tensor.uniform_(0.5, 1.5)
    return layer


class Block(nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.bn1, self.bn2 = norm(channels), norm(channels)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


def cnn():
    return Net(
        lambda m, x: m.head(m.pool(m.c(m.b(m.a(m.stem(x))))).flatten(1)),
        stem=nn.Conv2d(3, 8, 3, padding=1),
        a=Block(),
        b=Block(),
        c=Block(),
        pool=nn.AdaptiveAvgPool2d(1),
        head=nn.Linear(8, 10),
    ), (torch.randn(1, 3, 8, 8),)


class Encoder(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, width)
        )

    def forward(self, x):
        heads = (
            t.unflatten(-1, (2, -1)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1)
        )
        x = x + nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def transformer():
    return Net(lambda m, x: m.b(m.a(x)), a=Encoder(), b=Encoder()), (torch.randn(1, 6, 16),)


def samples(example, count=6):
    return [tuple(torch.randn_like(tensor) for tensor in example) for _ in range(count)]


def sqnr(wanted, got):
    wanted, got = wanted.detach().double(), got.double()
    return 10 * torch.log10(wanted.square().sum() / (wanted - got).square().sum()).item()


def on_runtime(pte):
    program = Runtime.get().load_program(pte)
    return lambda *inputs: program.load_method("forward").execute(inputs)


def kinds(result):
    return {finding.kind: finding for finding in result.findings}


class Counting(Executor):
    """The real workers, with a note of each region that they are asked to lower."""

    def __init__(self):
        self.lowered = []
        self.jobs = 0

    def submit(self, job):
        self.jobs += 1
        if isinstance(job, Lower) and job.samples:
            self.lowered.append(job.region)
        return shared_workers().submit(job)


def stock_quantized(module, example, data, quantizer):
    """By torchao's own flow."""
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    prepared = prepare_pt2e(
        torch.export.export(module, example).module(check_guards=False), quantizer
    )
    with torch.no_grad():
        for sample in data:
            prepared(*sample)
    return convert_pt2e(prepared)


def stock_pte(quantized, example, partitioner):
    from executorch.exir import to_edge_transform_and_lower

    exported = torch.export.export(quantized, example)
    return to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch().buffer
