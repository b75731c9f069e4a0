"""From the items of a data source to samples that fit a model."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from hetq.errors import InputError
from hetq.inputs.signature import Signature, as_tensor
from hetq.inputs.spool import Spool
from hetq.inputs.values import Data, Model

DataSource = str | os.PathLike[str] | Iterable[Any] | Data


def load_data(source: DataSource, model: Model) -> Data:
    if isinstance(source, Data):
        return source
    signature, name, labels = Signature(model.program), "samples", None
    if isinstance(source, str | os.PathLike):
        name, arrays = Path(source).name, dict(np.load(source))
        if "labels" in arrays:
            labels = [as_tensor(row).reshape(-1) for row in arrays.pop("labels")]
        rows = zip(*arrays.values(), strict=True)
        named = all(slot.path in arrays for slot in signature.free)
        source = (dict(zip(arrays, row, strict=True)) if named else row for row in rows)
    samples = Spool()
    for index, item in enumerate(source):
        values = signature.convert(signature.flatten(item))
        if problem := signature.misfit(values):
            values = [x[None] if isinstance(x, Tensor) else x for x in values]
            if signature.misfit(values):
                raise InputError(f"{name}, sample {index}: {problem}")
        samples.append(tuple(values))
    return Data(samples, name, labels)
