"""Calibration inputs that are like real ones: photographs, sentences and sounds."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CENTRED = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)

_OPENINGS = (
    "The ferry left the harbour an hour late",
    "Nobody in the village had seen snow in April",
    "She measured the flour twice",
    "Prices rose by 4% over the winter",
    "Our compiler rejects the second loop",
    "A heron stood in the shallows",
    "The committee met on Tuesday to discuss the new bridge",
    "I did not enjoy the film",
    "Dr. Okafor repeated the experiment with colder water",
    "The last train to Lisbon was full",
    "He tuned the old piano by ear",
)
_ENDINGS = (
    ".",
    ", and no one could say why.",
    ", although the forecast had promised otherwise.",
    ". Was that really a surprise?",
    ", so we went home and made soup.",
    "; the newspapers wrote about it for three weeks afterwards.",
    ", which delighted the children!",
)


def photographs(
    size: int, normal: tuple[Sequence[float], Sequence[float]] = IMAGENET, seed: int = 0
) -> Iterator[tuple[Tensor]]:
    """Endless crops and flips of the two photographs in scikit-learn (CC BY 2.0, see its notes)."""
    from sklearn.datasets import load_sample_images

    random = torch.Generator().manual_seed(seed)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in normal)

    def between(low: int, high: int) -> int:
        return int(torch.randint(low, high + 1, (), generator=random))

    originals = [torch.tensor(x).permute(2, 0, 1) / 255 for x in load_sample_images().images]
    for image in itertools.cycle(originals):
        _, height, width = image.shape
        side = between(height // 3, height)
        top, left = between(0, height - side), between(0, width - side)
        crop = image[None, :, top : top + side, left : left + side].contiguous()
        crop = F.interpolate(crop, (size, size), mode="bilinear", antialias=True)
        yield (((crop.flip(3) if between(0, 1) else crop) - mean) / std,)


def sentences(seed: int = 0) -> Iterator[str]:
    """Endless sentences. The counts of openings and endings are coprime, so 77 are distinct."""
    for index in itertools.count(38 * seed):
        yield _OPENINGS[index % len(_OPENINGS)] + _ENDINGS[index % len(_ENDINGS)]


def tokens(repository: str, length: int, seed: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless token ids, padded to `length`, each with its attention mask."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for sentence in sentences(seed):
        encoded = tokenizer(
            sentence, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        yield encoded["input_ids"], encoded["attention_mask"]


def characters(length: int, seed: int = 0) -> Iterator[tuple[Tensor]]:
    """Endless ASCII codes of running text, for models that have no tokenizer."""
    codes = itertools.chain.from_iterable(f"{text} ".encode() for text in sentences(seed))
    while True:
        yield (torch.tensor([list(itertools.islice(codes, length))]),)


def spectrograms(repository: str, seed: int = 0) -> Iterator[tuple[Tensor]]:
    """Endless log-mel features of `voices`."""
    from transformers import AutoFeatureExtractor

    extract = AutoFeatureExtractor.from_pretrained(repository)
    for wave in voices(rate := extract.sampling_rate, 10, seed):
        yield (extract(wave.numpy(), sampling_rate=rate, return_tensors="pt")["input_features"],)


def voices(rate: int, seconds: int, seed: int = 0) -> Iterator[Tensor]:
    """Endless waves of a synthetic voice: a gliding pitch, in syllables, over noise."""
    random = torch.Generator().manual_seed(seed)
    time = torch.arange(seconds * rate) / rate
    while True:
        pitch, glide, pace = torch.rand(3, generator=random)
        hertz = (90 + 160 * pitch) * (1 + 0.2 * torch.sin((1 + 4 * glide) * time))
        phase = 2 * torch.pi * hertz.cumsum(0) / rate
        voice = sum(torch.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
        syllables = torch.sin((15 + 15 * pace) * time).clamp(min=0)
        yield 0.1 * voice * syllables + 0.003 * torch.randn(len(time), generator=random)
