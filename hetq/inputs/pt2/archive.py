"""The members of a `.pt2` archive, within limits. It imports no torch."""

import gc
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic_core import from_json

from hetq.errors import InputError
from hetq.inputs.limits import MAX_GRAPH_BYTES, MAX_GRAPH_CONTAINERS, check_bytes, check_ops
from hetq.upstream.pt2.trust import pickled_object
from hetq.upstream.pt2.walk import READABLE_SCHEMA, Json

SAVE_AGAIN = "Export the model with torch 2.13 to 2.15, and save it with torch.export.save."


class Pt2:
    """An archive whose members are all in the folder `root`."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, root: str) -> None:
        self.path, self.archive, self._root, self._name = path, archive, root, path.name
        self._members = {member.removeprefix(root) for member in archive.namelist()}
        self._model = self._only_model()

    def program(self) -> Json:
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
        return saved

    def tensors(self, kind: str) -> dict[str, tuple[Json, str]]:
        """For each of the `"weights"` or `"constants"`: its entry, and the member that holds it."""
        entries = self._json(f"data/{kind}/{self._model}_{kind}_config.json")["config"]
        for name, entry in entries.items():
            if not entry["path_name"].startswith(("weight_", "tensor_")):
                raise pickled_object(name)
        folder = f"{self._root}data/{kind}/"
        return {name: (entry, folder + entry["path_name"]) for name, entry in entries.items()}

    def example(self) -> bytes:
        """The example inputs, which are a pickle. Empty if there are none."""
        member = f"data/sample_inputs/{self._model}.pt"
        return self.archive.read(self._root + member) if member in self._members else b""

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

    def _json(self, member: str) -> Json:
        return limited_json(self.archive, self._root + member, self._name)

    def _text(self, member: str) -> bytes:
        return _limited_text(self.archive, self._root + member, self._name)


def limited_json(archive: zipfile.ZipFile, member: str, name: str) -> Json:
    text = _limited_text(archive, member, name)
    # Counted in the text, because parsing is what would take the time and the memory.
    check_ops(text.count(b'"target":'), name)
    if text.count(b"{") + text.count(b"[") > MAX_GRAPH_CONTAINERS:
        raise InputError(
            f"The graph in {name} has over {MAX_GRAPH_CONTAINERS:,} JSON objects and "
            "lists, which is the limit. Export the model in parts."
        )
    parsed: Json = from_json(text)
    return parsed


def _limited_text(archive: zipfile.ZipFile, member: str, name: str) -> bytes:
    info = archive.getinfo(member)
    check_bytes(info.file_size, MAX_GRAPH_BYTES, f"The graph in {name}")
    with archive.open(info) as stream:
        return stream.read(info.file_size)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Parsing makes a million objects and no garbage, and collections would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
