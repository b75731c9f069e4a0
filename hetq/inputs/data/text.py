"""Text as data, through the model's own tokenizer."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from hetq.errors import InputError
from hetq.inputs.data.items import LABEL_NAMES, Item
from hetq.inputs.limits import MAX_TEXT_BYTES, check_bytes
from hetq.inputs.signature import Signature
from hetq.inputs.values import Model
from hetq.ir.language import Language

SUFFIXES = (".txt", ".jsonl")
_WINDOW = 256
_MOST_TOKENS = 8192

Record = tuple[str, str, Any]
"""A text's place, the text, and its label or None."""


def from_files(
    files: Sequence[Path], model: Model, signature: Signature, notes: list[str]
) -> Iterator[Item]:
    check_bytes(sum(file.stat().st_size for file in files), MAX_TEXT_BYTES, "the text")
    records = (record for file in files for record in _records(file, model, len(files) > 1))
    return from_records(records, model, signature, notes)


def from_records(
    records: Iterable[Record], model: Model, signature: Signature, notes: list[str]
) -> Iterator[Item]:
    if not (tokenizer := model.tokenizer):
        raise InputError(
            f"{model.name} brings no tokenizer. Open it as hf: or llm:, or give arrays of tokens."
        )
    if not model.language:
        fitted = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        length = int(signature.free[0].shape[1])
        for place, text, label in records:
            yield Item(place, dict(tokenizer(text, max_length=length, **fitted)), label)
        return
    cut = list(windows((text for _, text, _ in records), tokenizer, model.language))
    if (total := sum(tokens.numel() for tokens, _ in cut)) > _MOST_TOKENS:
        cut = cut[:: -(-total // _MOST_TOKENS)]
        used = sum(tokens.numel() for tokens, _ in cut)
        notes.append(f"Of the text's {total:,} tokens, {used:,} are used, from all parts of it.")
    yield from (Item(f"window {number}", window) for number, window in enumerate(cut))


def windows(
    texts: Iterable[str], tokenizer: Any, language: Language
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each text in runs of tokens, which all begin as the tokenizer begins a text."""
    opening = [
        token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id
    ]
    room = min(_WINDOW, language.context) - len(opening)
    for text in texts:
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        tokens = tokens[bool(opening) and tokens[:1] == opening :]  # a chat's template has it too
        for start in range(0, len(tokens) - 1, room):
            yield torch.tensor([opening + tokens[start : start + room]]), torch.tensor([0])


def _records(file: Path, model: Model, named: bool) -> Iterator[Record]:
    prefix = f"{file.name}, " * named
    try:
        content = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        content = "\0"
    if "\0" in content:
        raise InputError(f"{prefix}it is not UTF-8 text. Save it as UTF-8.")
    plain = file.suffix.lower() == ".txt"
    if plain and model.language:
        yield file.name, content.strip(), None
        return
    for number, line in enumerate(content.split("\n"), 1):
        if line := line.strip():
            place = f"{prefix}line {number}"
            yield (place, line, None) if plain else _record(place, line, model.tokenizer)


def _record(place: str, line: str, tokenizer: Any) -> Record:
    try:
        value = json.loads(line)
    except ValueError as error:
        raise InputError(f"{place} is not JSON: {getattr(error, 'msg', error)}.") from None
    match value:
        case str():
            return place, value, None
        case {"text": str(text)}:
            return place, text, next((value[key] for key in LABEL_NAMES if key in value), None)
        case {"messages": list(messages)} if getattr(tokenizer, "chat_template", None):
            return place, tokenizer.apply_chat_template(messages, tokenize=False), None
    raise InputError(f'{place} needs a "text", or "messages" for a model with a chat template.')
