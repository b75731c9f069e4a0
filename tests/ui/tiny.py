"""A model that lowers in a moment, saved with its data and a plan."""

import json

import numpy as np
import torch
from torch import nn

PLAN = {
    "targets": {
        "npu": {"backend": "tosa"},
        "cpu": {"backend": "xnnpack"},
        "float": {"backend": "xnnpack", "quantization": "none"},
    },
    "default": "cpu",
    "rules": [{"target": "npu", "modules": ["second"]}],
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.norm(self.conv(x)).relu() + x


class Tiny(nn.Module):
    """XNNPACK has no layer norm, so that runs on portable kernels."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = Block(), Block(), nn.LayerNorm(6)

    def forward(self, x):
        return self.last(self.second(self.first(x)))


def save_model(path, module=Tiny, seed=0):
    torch.manual_seed(seed)
    torch.export.save(torch.export.export(module().eval(), (torch.randn(1, 4, 6, 6),)), path)
    return path


def save_data(path, spread=1.0):
    samples = np.random.default_rng(0).normal(0, spread, (4, 4, 6, 6))
    np.savez(path, x=samples.astype(np.float32))
    return path


def save_all(folder, plan=PLAN):
    """The fields of the Open dialog."""
    (folder / "plan.json").write_text(json.dumps(plan))
    return {
        "model": save_model(folder / "tiny.pt2"),
        "data": save_data(folder / "data.npz"),
        "plan": folder / "plan.json",
        "eval_data": "",
    }
