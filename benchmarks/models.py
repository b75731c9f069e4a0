"""Real architectures, as factories: `hetq inspect benchmarks/models.py:resnet18`.

Each returns `(module, example_inputs)`, and `samples(name, count)` gives data for it.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from samples import CENTRED, characters, photographs, spectrograms, tokens, voices
from torch import Tensor, nn
from torch.nn import functional as F

Inputs = tuple[Tensor, ...]
Made = tuple[nn.Module, Inputs]

DISTILBERT = "distilbert/distilbert-base-uncased"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"
CACHE_LENGTH = 32


def resnet18() -> Made:
    import timm

    return _made("resnet18", timm.create_model("resnet18.a1_in1k", pretrained=True))


def vit() -> Made:
    from transformers import AutoModelForImageClassification

    name = "google/vit-base-patch16-224"
    return _made("vit", AutoModelForImageClassification.from_pretrained(name))


def distilbert() -> Made:
    from transformers import AutoModel

    return _made("distilbert", AutoModel.from_pretrained(DISTILBERT))


def gpt2() -> Made:
    from transformers import AutoModelForCausalLM

    return _made("gpt2", _Logits(AutoModelForCausalLM.from_pretrained(GPT2)))


def whisper_encoder() -> Made:
    from transformers import AutoModel

    return _made("whisper_encoder", AutoModel.from_pretrained(WHISPER).get_encoder())


def dinov2() -> Made:
    from transformers import AutoModel

    return _made("dinov2", AutoModel.from_pretrained("facebook/dinov2-small"))


def resnet50() -> Made:
    import timm

    return _made("resnet50", timm.create_model("resnet50.a1_in1k", pretrained=True))


def minilm() -> Made:
    from transformers import AutoModel

    return _made("minilm", AutoModel.from_pretrained(MINILM))


def wav2vec2() -> Made:
    from transformers import AutoModelForCTC

    return _made("wav2vec2", AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"))


def deit_tiny() -> Made:
    import timm

    return _made("deit_tiny", timm.create_model("deit_tiny_patch16_224.fb_in1k", pretrained=True))


def mobilenet_small() -> Made:
    import timm

    name = "mobilenetv3_small_100.lamb_in1k"
    return _made("mobilenet_small", timm.create_model(name, pretrained=True))


def t5_encoder() -> Made:
    from transformers import T5EncoderModel

    return _made("t5_encoder", T5EncoderModel.from_pretrained(T5))


def mpnet() -> Made:
    from transformers import AutoModel

    return _made("mpnet", AutoModel.from_pretrained(MPNET))


def mobilenet_v2() -> Made:
    from torchvision import models

    return _untrained("mobilenet_v2", models.mobilenet_v2)


def mobilenet_v3() -> Made:
    from torchvision import models

    return _untrained("mobilenet_v3", models.mobilenet_v3_small)


def efficientnet() -> Made:
    from torchvision import models

    return _untrained("efficientnet", models.efficientnet_b0)


def detector_backbone() -> Made:
    """Faster R-CNN's ResNet and feature pyramid, which returns a dict of five maps."""
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    def make() -> nn.Module:
        return resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
        )

    return _untrained("detector_backbone", make)


def unet() -> Made:
    return _untrained("unet", _UNet)


def lstm() -> Made:
    return _untrained("lstm", _Recurrent)


def kv_decoder() -> Made:
    """One step of a decoder that keeps its keys and values in buffers."""
    return _untrained("kv_decoder", _Decoder)


def deep_transformer(layers: int = 140) -> Made:
    """Narrow, with 23 ops in each layer."""
    return _untrained("deep_transformer", lambda: _Transformer(layers))


def _steps(seed: int) -> Iterator[Inputs]:
    for index, (token,) in enumerate(characters(1, seed)):
        yield token, torch.tensor([index % CACHE_LENGTH])


SOURCES: dict[str, Callable[[int], Iterator[Inputs]]] = {
    "resnet18": lambda seed: photographs(224, seed=seed),
    "vit": lambda seed: photographs(224, CENTRED, seed),
    "distilbert": lambda seed: tokens(DISTILBERT, 32, seed),
    "gpt2": lambda seed: tokens(GPT2, 32, seed),
    "whisper_encoder": lambda seed: spectrograms(WHISPER, seed),
    "dinov2": lambda seed: photographs(224, seed=seed),
    "resnet50": lambda seed: photographs(224, seed=seed),
    "minilm": lambda seed: tokens(MINILM, 128, seed),
    "wav2vec2": lambda seed: ((wave[None] / wave.std(),) for wave in voices(16_000, 4, seed)),
    "deit_tiny": lambda seed: photographs(224, seed=seed),
    "mobilenet_small": lambda seed: photographs(224, seed=seed),
    "t5_encoder": lambda seed: tokens(T5, 64, seed),
    "mpnet": lambda seed: tokens(MPNET, 64, seed),
    "mobilenet_v2": lambda seed: photographs(224, seed=seed),
    "mobilenet_v3": lambda seed: photographs(224, seed=seed),
    "efficientnet": lambda seed: photographs(128, seed=seed),
    "detector_backbone": lambda seed: photographs(128, seed=seed),
    "unet": lambda seed: photographs(64, seed=seed),
    "lstm": lambda seed: characters(8, seed),
    "kv_decoder": _steps,
    "deep_transformer": lambda seed: characters(16, seed),
}
"""For each factory, its endless inputs from a seed."""


def samples(name: str, count: int, seed: int = 0) -> list[Inputs]:
    """Input tuples for the factory `name`. Another seed gives other samples."""
    return list(islice(SOURCES[name](seed), count))


def _made(name: str, module: nn.Module) -> Made:
    return module.eval(), samples(name, 1)[0]


def _untrained(name: str, make: Callable[[], nn.Module]) -> Made:
    """With the statistics that batch norm starts from, a deep net's outputs fade to nothing."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        module = make().eval()
        if norms := [m for m in module.modules() if isinstance(m, nn.BatchNorm2d)]:
            for norm in norms:
                norm.train().momentum = 1.0
            module(torch.cat([image for (image,) in samples(name, 16)]))
    return _made(name, module)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


def _double_conv(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(_double_conv(*pair) for pair in ((3, 16), (16, 32), (32, 64)))
        self.bottom = _double_conv(64, 128)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, stride=2) for n in (64, 32, 16))
        self.up = nn.ModuleList(_double_conv(2 * n, n) for n in (64, 32, 16))
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, image: Tensor) -> Tensor:
        x, skips = image, []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(128, 32)
        self.lstm = nn.LSTM(32, 64, num_layers=2, batch_first=True)
        self.head = nn.Linear(64, 128)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(text))[0])


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.depth = heads, width // heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, *context: Tensor) -> Tensor:
        query, key, value = (
            project(x).view(1, -1, self.heads, self.depth).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        return self.out(self.attend(query, key, value, *context).transpose(1, 2).flatten(2))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *context: Tensor) -> Tensor:
        return (query @ key.transpose(2, 3) * self.depth**-0.5).softmax(-1) @ value


class _CachedAttention(_Attention):
    keys: Tensor
    values: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, self.heads, CACHE_LENGTH, self.depth))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *context: Tensor) -> Tensor:
        position, visible = context
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        return F.scaled_dot_product_attention(query, self.keys, self.values, visible)


class _Layer(nn.Module):
    def __init__(self, width: int, attention: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), attention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        x = x + self.attention(self.norm1(x), *context)
        return x + self.mlp(self.norm2(x))


class _Transformer(nn.Module):
    def __init__(self, layers: int, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Embedding(128, width)
        self.layers = nn.Sequential(*(_Layer(width, _Attention) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.embed(text))))


class _Decoder(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embed, self.place = nn.Embedding(128, width), nn.Embedding(CACHE_LENGTH, width)
        self.layers = nn.ModuleList(_Layer(width, _CachedAttention) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128)

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x = self.embed(token) + self.place(position)
        visible = (torch.arange(CACHE_LENGTH) <= position).view(1, 1, 1, -1)
        for layer in self.layers:
            x = layer(x, position, visible)
        return self.head(self.norm(x))
