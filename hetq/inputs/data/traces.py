"""The data of a model with methods: its calls, in the order in which a program would make them."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hetq.errors import InputError, nearest
from hetq.inputs.archives import reading
from hetq.inputs.limits import MAX_SAMPLES
from hetq.inputs.signature import Signature
from hetq.inputs.tensor_files import load_tensors
from hetq.inputs.values import Model
from hetq.ir.stored import Sample


def trace(source: Any, methods: Mapping[str, Model]) -> Iterator[Sample]:
    form = f'a list of calls such as ("{next(iter(methods))}", inputs), or a .pt file of one'
    if isinstance(source, Path) and source.suffix.lower() in (".pt", ".pth"):
        with reading(source), source.open("rb") as file:
            source = load_tensors(file, "it", mapped=source)
    if not isinstance(source, Iterable) or isinstance(source, Mapping):
        raise InputError(f"the model has methods, so its data is {form}.")
    signatures = {name: Signature(method.program) for name, method in methods.items()}
    uncalled = dict.fromkeys(methods)
    for number, call in enumerate(source):
        if not (isinstance(call, tuple | list) and call and isinstance(name := call[0], str)):
            raise InputError(f"call {number} names no method. The data must be {form}.")
        if name not in methods:
            raise InputError(
                f"call {number}: there is no method {name!r}. {nearest(name, methods)}"
            )
        if number >= MAX_SAMPLES:
            raise InputError(f"it has over {MAX_SAMPLES:,} calls. A few hundred will calibrate.")
        signature, inputs = signatures[name], call[1] if len(call) == 2 else call[1:]
        try:
            values = signature.convert(signature.flatten(inputs))
            if problem := signature.misfit(values):
                raise InputError(problem)
        except InputError as error:
            raise InputError(f"call {number}, of {name}: {error}") from None
        uncalled.pop(name, None)
        yield name, *values
    if uncalled:
        raise InputError(f"it never calls {' or '.join(uncalled)}. Each method needs a call.")
