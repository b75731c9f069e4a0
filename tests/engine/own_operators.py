"""A user's library of custom operators. It has no kernels for ExecuTorch's runtime."""

import torch


@torch.library.custom_op("own::softmax", mutates_args=())
def softmax(x: torch.Tensor) -> torch.Tensor:
    """Its name is one of ATen's, and its arguments and its values are not."""
    return x.cumsum(-1)


@torch.library.custom_op("own::halves", mutates_args=())
def halves(x: torch.Tensor, factor: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x * factor, x.sin()


@torch.library.custom_op("own::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


softmax.register_fake(torch.empty_like)
halves.register_fake(lambda x, factor: (torch.empty_like(x), torch.empty_like(x)))
torch.library.define("own::softmax.out", "(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
