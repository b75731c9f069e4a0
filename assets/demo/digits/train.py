"""Trains `demo:digits` and writes its model and samples beside this script. Needs scikit-learn."""

import os
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

HERE = Path(__file__).resolve().parent
EPOCHS, BATCH, HELD_OUT, CALIBRATION = 25, 64, 200, 64


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(x)))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.norm1(self.conv1(x)))
        return F.relu(x + self.norm2(self.conv2(y)))


class Branches(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.point = nn.Conv2d(width, width // 4, 1)
        self.near = nn.Conv2d(width, width // 2, 3, padding=1)
        self.far = nn.Conv2d(width, width // 4, 5, padding=2)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([F.relu(branch(x)) for branch in (self.point, self.near, self.far)], 1)


class Tokens(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.position = nn.Parameter(0.02 * torch.randn(1, count, width))

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(2).transpose(1, 2) + self.position


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.scale = width**-0.5

    def forward(self, x: Tensor) -> Tensor:
        scores = self.query(x) @ self.key(x).transpose(1, 2) * self.scale
        return self.out(scores.softmax(-1) @ self.value(x))


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Head(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.classify = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(x.mean(1))


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = Conv(1, 16, 3)
        self.residual = nn.Sequential(Residual(16), Residual(16))
        self.reduce = Conv(16, 32, 3, stride=2)
        self.branches = nn.Sequential(Branches(32), Branches(32))
        self.tokens = Tokens(16, 32)
        self.encoder = Encoder(32)
        self.head = Head(32)

    def forward(self, image: Tensor) -> Tensor:
        features = self.branches(self.reduce(self.residual(self.stem(image))))
        return self.head(self.encoder(self.tokens(features)))


def train(images: Tensor, labels: Tensor) -> Digits:
    model = Digits()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = EPOCHS * -(-len(images) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images[rows]), labels[rows], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


def save(model: Digits, example: Tensor) -> None:
    program = torch.export.export(model, (example,))
    # Stack traces name files by their whole path, which is of no use on another machine.
    for node in program.graph.nodes:
        if trace := node.meta.get("stack_trace"):
            for folder in (HERE, Path(torch.__file__).parents[1]):
                trace = trace.replace(f"{folder}{os.sep}", "")
            node.meta["stack_trace"] = trace
    torch.export.save(program, HERE / "model.pt2")


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.images))
    images = (torch.from_numpy(digits.images).float() / 16).unsqueeze(1)[order]
    labels = torch.from_numpy(digits.target)[order]
    model = train(images[HELD_OUT:], labels[HELD_OUT:])
    save(model, images[HELD_OUT:][:1].clone())
    parts = {"held_out": slice(HELD_OUT), "calibration": slice(HELD_OUT, HELD_OUT + CALIBRATION)}
    for name, rows in parts.items():
        np.savez_compressed(HERE / name, image=images[rows].numpy(), labels=labels[rows].numpy())
    right = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    print(f"{right.sum()} of {HELD_OUT} held-out digits are right")


if __name__ == "__main__":
    main()
