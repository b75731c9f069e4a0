"""Pretrained models by name. Nothing else in hetq uses the network."""

import importlib
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hetq.errors import InputError, nearest
from hetq.inputs.functions import reported
from hetq.inputs.models.programs import as_model
from hetq.inputs.values import Model, Preprocessing

TOKENS = 64
"""The length that a text model is exported with."""

_USE_A_FACTORY = "Name a function that returns (module, example_inputs) as file.py:function."


def from_timm(name: str) -> Model:
    timm = library("timm", "timm")
    name = name.removeprefix("timm/")
    if not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. {nearest(name, timm.list_models())}")
    with reported(f"Loading timm:{name}"):
        module = timm.create_model(name, pretrained=True)
    config = timm.data.resolve_model_data_config(module)
    images = _images(config["mean"], config["std"], config["crop_pct"])
    return _export(module, (_noise(*config["input_size"]),), name, images)


def from_torchvision(name: str) -> Model:
    models = library("torchvision", "torchvision").models
    if name not in (classifiers := models.list_models(models)):
        raise InputError(
            f"torchvision has no classifier {name!r}. {nearest(name, classifiers)} "
            f"For its other models: {_USE_A_FACTORY}"
        )
    weights = models.get_model_weights(name).DEFAULT
    with reported(f"Loading torchvision:{name}"):
        module = models.get_model(name, weights=weights)
    preset = weights.transforms()
    side = preset.crop_size[0]
    images = _images(preset.mean, preset.std, side / preset.resize_size[0])
    return _export(module, (_noise(3, side, side),), name, images)


def from_transformers(name: str) -> Model:
    """`name` is a repository or a folder. Code that comes with the model is never run."""
    transformers = library("transformers", "hf")
    with reported(f"Loading hf:{name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise InputError(
                f"hf:{name} is an encoder and a decoder, which a device runs apart. "
                f"{_USE_A_FACTORY} `model.get_encoder()` gives the encoder."
            )
        config.use_cache = False
        kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            kind = transformers.AutoModel
        # A config may name an attention kernel to download, so the choice is not left to it.
        module = kind.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=False,
        )
        inputs, images = _transformers_inputs(transformers, module, name)
        tokenizer = None if images else tokenizer_of(transformers, name)
    return replace(_export(module, inputs, short_name(name), images), tokenizer=tokenizer)


def short_name(name: str) -> str:
    return name.rstrip("/\\").rpartition("/")[2]


def tokenizer_of(transformers: ModuleType, name: str) -> Any:
    """None if the model was saved without one."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # Without its files, it is made all the same, with nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        return None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _transformers_inputs(
    transformers: ModuleType, module: Any, name: str
) -> tuple[dict[str, Tensor], Preprocessing | None]:
    config = module.config
    if module.main_input_name == "input_ids":
        length = min(TOKENS, getattr(config, "max_position_embeddings", TOKENS))
        ids = torch.randint(config.vocab_size, (1, length), generator=_random())
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, None
    if module.main_input_name == "pixel_values":
        # Read as a dict, since the processors' classes need torchvision.
        saved, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
        size = saved.get("crop_size") or saved.get("size") or config.image_size
        if isinstance(size, int):
            size = {"shortest_edge": size}
        shape = (size.get(side, size.get("shortest_edge")) for side in ("height", "width"))
        crop = saved.get("crop_pct", 1.0 if saved.get("do_center_crop") else None)
        images = _images(saved.get("image_mean", [0.5]), saved.get("image_std", [0.5]), crop)
        return {"pixel_values": _noise(getattr(config, "num_channels", 3), *shape)}, images
    raise InputError(
        f"hf:{name} takes {module.main_input_name}, and hetq makes examples for text and images "
        f"only. {_USE_A_FACTORY}"
    )


def _export(module: nn.Module, inputs: Any, name: str, images: Preprocessing | None) -> Model:
    model = as_model((module.eval(), inputs), name)
    note = "The example inputs are random: give real data before you trust any accuracy."
    return replace(model, preprocessing=images, notes=(*model.notes, note))


def library(package: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise InputError(
            f"{extra}: models need {package}. Install it, or hetq with the extra [{extra}]."
        ) from None


def _images(mean: Any, std: Any, crop: float | None) -> Preprocessing:
    return Preprocessing(mean=tuple(mean), std=tuple(std), crop=crop and min(crop, 1.0))


def _noise(*shape: int) -> Tensor:
    return torch.randn(1, *shape, generator=_random())


def _random() -> torch.Generator:
    return torch.Generator().manual_seed(0)
