"""A `Model` from a `.pt2`: its program, weights and example."""

import io
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from hetq.errors import NAME_THE_LIBRARY, InputError
from hetq.inputs.archives import open_archive
from hetq.inputs.models.programs import from_program
from hetq.inputs.pt2.archive import Pt2, collector_paused
from hetq.inputs.pt2.files import open_pt2
from hetq.inputs.tensor_files import load_tensors, read_members
from hetq.inputs.values import Model
from hetq.upstream.pt2.pickled import read_parts
from hetq.upstream.pt2.program import read_program, read_tensor
from hetq.upstream.pt2.trust import NeedsCode, UnknownOperator, pickled_object
from hetq.upstream.torch_names import pytree


def open_model_file(path: Path) -> Model:
    with open_pt2(path) as pt2:
        program = _program(pt2)
        model = from_program(program, path.stem, lambda: _example(pt2))
    if model.example is not None:
        program.example_inputs = program.call_spec.in_spec.unflatten(model.example)
    return model


def _program(pt2: Pt2) -> ExportedProgram:
    try:
        with collector_paused():
            return read_program(pt2.program(), _tensors(pt2, "weights"), _tensors(pt2, "constants"))
    except UnknownOperator as error:
        raise InputError(
            f"{pt2.path.name} holds {error}. Is it a custom one? {NAME_THE_LIBRARY}"
        ) from None
    except NeedsCode as error:
        raise InputError(
            f"{pt2.path.name} holds {error}. hetq runs no code from a file. If you trust this "
            "one, write a function that returns torch.export.load(path), and open "
            "file.py:function."
        ) from None
    except ModuleNotFoundError as error:
        raise InputError(
            f"{pt2.path.name} uses operators of {error.name}. Install that package."
        ) from None


def _example(pt2: Pt2) -> list[Any] | None:
    """The flat example inputs. They are a pickle, so reading them may be refused."""
    content = pt2.example()
    return pytree.tree_leaves(load_tensors(io.BytesIO(content), "the example")) if content else None


def _tensors(pt2: Pt2, kind: str) -> dict[str, Tensor]:
    entries = pt2.tensors(kind)
    records = read_members(pt2.path, pt2.archive, (member for _, member in entries.values()))
    storages: dict[Any, Tensor] = {}
    subclasses: dict[str, dict[str, Tensor]] = {}
    tensors: dict[str, Tensor] = {}
    for name, (entry, member) in entries.items():
        if not records[member] and {"as_int": 0} not in entry["tensor_meta"]["sizes"]:
            raise InputError(
                f"{pt2.path.name} has no values for {name}: it was exported with fake or meta "
                "tensors. Load the real weights, and export it again."
            )
        if entry["use_pickle"]:
            subclasses[member] = subclasses.get(member) or _parts(name, records[member], pt2)
            tensors |= {name + path: part for path, part in subclasses[member].items()}
        else:
            tensors[name] = read_tensor(entry, records[member], storages)
    return tensors


def _parts(name: str, record: memoryview, pt2: Pt2) -> dict[str, Tensor]:
    archive = open_archive(io.BytesIO(record), f"{name} in {pt2.path.name}")
    # Archives inside an archive could each unpack to the limit, and torch compresses none.
    plain = sum(member.file_size for member in archive.infolist()) <= len(record)
    if not (parts := plain and read_parts(archive)):
        raise pickled_object(name)
    return parts
