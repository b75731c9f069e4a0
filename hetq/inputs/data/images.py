"""A folder of images as samples, with its sub-folders as classes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import ValidationError
from torch import Tensor

from hetq.errors import InputError
from hetq.inputs.archives import reading
from hetq.inputs.data.items import Item
from hetq.inputs.signature import Signature
from hetq.inputs.values import Model, Preprocessing

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
"""Pillow would hand some others, such as EPS, to an outside program."""
SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
SETTINGS = "preprocessing.json"

_MODES = {1: "L", 3: "RGB"}


class ImageFolder:
    def __init__(self, folder: Path, files: list[Path], model: Model, signature: Signature) -> None:
        self._folder, self._files, self._model = folder, files, model
        slot = signature.free[0] if len(signature.free) == 1 else None
        shape = _traced(model, slot.name) if slot else []
        sizes = shape[-3:] if len(shape) in (3, 4) else []
        if not (slot and slot.dtype and sizes and {sizes[0], sizes[2]} & _MODES.keys()):
            raise InputError(
                "images suit a model with one input of 1 or 3 channels, and this one takes "
                f"{signature.describe()}. Save its inputs in an .npz file."
            )
        self._channels_last = sizes[0] not in _MODES
        self._channels = sizes.pop(2 if self._channels_last else 0)
        self._height, self._width = sizes
        self._scaled = slot.dtype.is_floating_point
        self.preprocessing = self._settings()

    def items(self, notes: list[str]) -> Iterator[Item]:
        notes.append(self._statement())
        classes = self._classes(notes)
        for file in self._files:
            place = file.relative_to(self._folder)
            with reading(file), Image.open(file, formats=_FORMATS) as image:
                pixels = self._pixels(image)
            yield Item(place.as_posix(), (pixels,), classes.get(place.parts[0]))

    def _settings(self) -> Preprocessing:
        grey = Preprocessing(mean=(0.0,), std=(1.0,))
        settings = self._model.preprocessing or (Preprocessing() if self._channels == 3 else grey)
        path = self._folder / SETTINGS
        if path.is_file():
            with reading(path):
                try:
                    saved = Preprocessing.model_validate_json(path.read_text("utf-8-sig"))
                except ValidationError as error:
                    first = error.errors()[0]
                    raise InputError(
                        f"{SETTINGS}: {'.'.join(map(str, first['loc']))}: {first['msg']}. "
                        f"An example: {settings.model_dump_json()}"
                    ) from None
            settings = settings.model_copy(update=saved.model_dump(exclude_unset=True))
        if not {len(settings.mean), len(settings.std)} <= {1, self._channels}:
            raise InputError(f"{SETTINGS}: mean and std need 1 or {self._channels} values each.")
        return settings

    def _statement(self) -> str:
        settings = self.preprocessing
        fit = "stretched"
        if settings.crop is not None:
            fit = f"cropped to the central {settings.crop:.0%} and resized"
        scale = f"scaled to 0..1, less {list(settings.mean)}, over {list(settings.std)}"
        return (
            f"Images are {fit} to {self._width}×{self._height}, and "
            f"{scale if self._scaled else 'left as 0..255'}. To change that, put a {SETTINGS} in "
            f"the folder, such as {settings.model_dump_json()}."
        )

    def _classes(self, notes: list[str]) -> dict[str, int]:
        """Numbers as they are; names in sorted order, as torchvision numbers them in training."""
        places = [file.relative_to(self._folder).parts for file in self._files]
        names = sorted({parts[0] for parts in places if len(parts) > 1})
        if not names:
            return {}
        outputs = _traced(self._model, self._model.program.graph_signature.user_outputs[0])
        count = outputs[-1] if outputs else 0
        if any(len(parts) == 1 for parts in places):
            notes.append("Some images are outside the sub-folders, so there are no labels.")
        elif all(name.isdecimal() and int(name) < count for name in names):
            return {name: int(name) for name in names}
        elif len(names) == count:
            notes.append(f"The sub-folders are the classes in sorted order, from {names[0]} as 0.")
            return {name: index for index, name in enumerate(names)}
        else:
            notes.append(
                f"There are no labels: the model has {count} classes and the folder has "
                f"{len(names)}. Name each sub-folder by the number of its class."
            )
        return {}

    def _pixels(self, image: Image.Image) -> Tensor:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            # Converting 16 bits to 8 would clip, and turn nearly every pixel white.
            image = image.convert("I").point(lambda level: level * (1 / 257) + 0.5)
        image = image.convert(_MODES[self._channels])
        size, crop = (self._width, self._height), self.preprocessing.crop
        if crop is None:
            image = image.resize(size, Image.Resampling.BICUBIC)
        else:
            image = ImageOps.fit(image, size, Image.Resampling.BICUBIC, bleed=(1 - crop) / 2)
        pixels = torch.from_numpy(np.array(image)).reshape(self._height, self._width, -1)
        if self._scaled:
            mean, std = torch.tensor(self.preprocessing.mean), torch.tensor(self.preprocessing.std)
            pixels = (pixels / 255 - mean) / std
        return pixels if self._channels_last else pixels.permute(2, 0, 1)


def _traced(model: Model, name: object) -> list[int]:
    """The shape that a node had when the model was exported."""
    value = next((n.meta.get("val") for n in model.program.graph.nodes if n.name == name), None)
    sizes = getattr(value, "shape", ())
    return [size if isinstance(size, int) else int(size.node.hint or 0) for size in sizes]
