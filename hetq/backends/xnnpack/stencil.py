"""Putting other weights into compiled code.

XNNPACK's graph names each constant by the SHA-256 of its bytes, and those lie beside the graph.
So other weights need only other names, which are just as long.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor
from torch import Tensor

from hetq.backends.contract.compiled import DelegateCode, Stencil
from hetq.jobs.blobs import raw
from hetq.upstream.private_names import named_data

Form = Callable[[Tensor], Tensor]
_DIGEST = re.compile(rb"[0-9a-f]{64}")


def stencil(code: DelegateCode, weights: Mapping[str, Tensor]) -> Stencil | None:
    """None unless each of the code's constants is a number, or a weight in a known form."""
    entries = code.named_data.pte_data if code.named_data else {}
    names = {name[-64:]: name for name in entries}
    sources: dict[str, list[tuple[str, Form]]] = defaultdict(list)
    for key, weight in weights.items():
        for form in _forms(weight):
            if name := names.get(sha256(raw(form(weight))).hexdigest()):
                sources[name].append((key, form))
    numbers = {
        name: bytes(code.named_data.buffers[entry.buffer_index])
        for name, entry in entries.items()
        if name not in sources
    }
    if any(len(data) > 4 for data in numbers.values()):
        return None
    layout = {
        name: (entry.alignment, numbers.get(name) or sources[name])
        for name, entry in entries.items()
    }
    used = frozenset(key for found in sources.values() for key, _ in found)
    return Stencil(used, partial(_stamp, replace(code, named_data=None), layout))


def _forms(weight: Tensor) -> list[Form]:
    """Only a convolution's weight is laid out anew."""
    if weight.dim() > 3:
        return []
    if weight.dtype == torch.int8 and weight.dim() == 2 and -8 <= weight.min() <= weight.max() <= 7:
        return [torch.detach, NodeVisitor.convert_to_qc4w]
    return [torch.detach, Tensor.bfloat16] if weight.dtype == torch.float32 else [torch.detach]


def _stamp(
    code: DelegateCode,
    layout: Mapping[str, tuple[int, bytes | list[tuple[str, Form]]]],
    weights: Mapping[str, Tensor],
) -> DelegateCode | None:
    digests, entries = {}, []
    for name, (alignment, source) in layout.items():
        found = (
            {source}
            if isinstance(source, bytes)
            else {bytes(raw(form(weights[key]))) for key, form in source}
        )
        if len(found) > 1:
            return None  # weights that were equal, and so were stored once, now differ
        digest = sha256(data := found.pop()).hexdigest()
        digests[name[-64:].encode()] = digest.encode()
        entries.append((name[:-64] + digest, data, alignment))
    processed = _DIGEST.sub(lambda match: digests.get(match[0], match[0]), code.processed)
    return replace(code, processed=processed, named_data=named_data(entries))
