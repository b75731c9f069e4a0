"""The members of a `.pt2` archive."""

import gc
import io
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import from_json
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from hetq.errors import InputError
from hetq.inputs.archives import load_tensors, read_members
from hetq.inputs.limits import MAX_GRAPH_BYTES, MAX_GRAPH_CONTAINERS, check_bytes, check_ops
from hetq.upstream.pt2_program import READABLE_SCHEMA, read_program, read_tensor
from hetq.upstream.pt2_trust import NeedsCode

SAVE_AGAIN = "Export the model with torch 2.13 to 2.15, and save it with torch.export.save."


class Pt2:
    """An archive whose members are all in the folder `root`."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, root: str) -> None:
        self._path, self._archive, self._root, self._name = path, archive, root, path.name
        self._members = {member.removeprefix(root) for member in archive.namelist()}
        self._model = self._only_model()

    def program(self) -> ExportedProgram:
        try:
            with _collector_paused():
                return self._program()
        except NeedsCode as error:
            raise InputError(
                f"{self._name} holds {error}. hetq runs no code from a file. If you trust this "
                "one, write a function that returns torch.export.load(path), and open "
                "file.py:function."
            ) from None
        except ModuleNotFoundError as error:
            raise InputError(
                f"{self._name} uses operators of {error.name}. Install that package."
            ) from None

    def example(self) -> list[Any] | None:
        """The flat example inputs. They are a pickle, so reading them may be refused."""
        member = f"data/sample_inputs/{self._model}.pt"
        if member not in self._members or not (content := self._archive.read(self._root + member)):
            return None
        return pytree.tree_leaves(load_tensors(io.BytesIO(content), "the example"))

    def _only_model(self) -> str:
        models = sorted(
            member.removeprefix("models/").removesuffix(".json")
            for member in self._members
            if member.startswith("models/") and member.endswith(".json")
        )
        if not models:
            raise InputError(
                f"{self._name} holds no exported graph: AOTInductor packages hold compiled code "
                f"alone. {SAVE_AGAIN}"
            )
        if len(models) > 1 and "model" not in models:
            raise InputError(
                f"{self._name} holds several programs ({', '.join(models)}). Save the one that "
                "you want with torch.export.save."
            )
        return "model" if "model" in models else models[0]

    def _program(self) -> ExportedProgram:
        saved = self._json(f"models/{self._model}.json")
        if saved["schema_version"]["major"] != READABLE_SCHEMA or (
            f"data/weights/{self._model}_weights_config.json" not in self._members
        ):
            version = saved.get("torch_version", "of another version")
            raise InputError(
                f"{self._name} is in the format of torch {version}, which hetq cannot read. "
                f"{SAVE_AGAIN}"
            )
        if "byteorder" in self._members and self._text("byteorder").decode() != sys.byteorder:
            raise InputError(f"{self._name} has another machine's byte order. Export it here.")
        return read_program(saved, self._tensors("weights"), self._tensors("constants"))

    def _json(self, member: str) -> Any:
        text = self._text(member)
        # Counted in the text, because parsing is what would take the time and the memory.
        check_ops(text.count(b'"target":'), self._name)
        if text.count(b"{") + text.count(b"[") > MAX_GRAPH_CONTAINERS:
            raise InputError(
                f"The graph in {self._name} has over {MAX_GRAPH_CONTAINERS:,} JSON objects and "
                "lists, which is the limit. Export the model in parts."
            )
        return from_json(text)

    def _text(self, member: str) -> bytes:
        info = self._archive.getinfo(self._root + member)
        check_bytes(info.file_size, MAX_GRAPH_BYTES, f"The graph in {self._name}")
        with self._archive.open(info) as stream:
            return stream.read(info.file_size)

    def _tensors(self, kind: str) -> dict[str, Tensor]:
        entries = self._json(f"data/{kind}/{self._model}_{kind}_config.json")["config"]
        for name, entry in entries.items():
            if entry["use_pickle"] or not entry["path_name"].startswith(("weight_", "tensor_")):
                raise NeedsCode(f"{name!r} as a pickled object, such as a tensor subclass")
        paths = {name: f"{self._root}data/{kind}/{e['path_name']}" for name, e in entries.items()}
        records = read_members(self._path, self._archive, paths.values())
        storages: dict[Any, Tensor] = {}
        tensors = {}
        for name, entry in entries.items():
            record = records[paths[name]]
            if not record and {"as_int": 0} not in entry["tensor_meta"]["sizes"]:
                raise InputError(
                    f"{self._name} has no values for {name}: it was exported with fake or meta "
                    "tensors. Load the real weights, and export it again."
                )
            tensors[name] = read_tensor(entry, record, storages)
        return tensors


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsing makes a million objects and no garbage, and collections would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
