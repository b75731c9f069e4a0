"""Custom operators that are left to the CPU, and that this host's runtime has no kernel for."""

from collections import defaultdict
from collections.abc import Iterator

from hetq.analysis.placed import PlacedModel
from hetq.ir import ops
from hetq.results.result import Finding
from hetq.results.wording import naming
from hetq.upstream.torch_names import missing_out_variant


def run_in_torch(now: PlacedModel) -> dict[str, list[str]]:
    """The user's ops, by the operator that they call."""
    groups: dict[str, list[str]] = defaultdict(list)
    for part in now.partition.parts:
        for name, op in part.answer.lowered.kernelless.items() if part.answer.lowered else ():
            if ops.namespace(op) in now.model.custom:
                groups[op.removeprefix("edge.")].append(name)
    return groups


def without_kernels(now: PlacedModel) -> Iterator[Finding]:
    for op, nodes in run_in_torch(now).items():
        calls = f"{naming(now.graph, nodes)}: {op.removesuffix('.default')} is a custom operator"
        if wanted := missing_out_variant(ops.resolve(op)):
            message = (
                f"{calls} with no out variant, which is the form that ExecuTorch calls. Add this "
                f"to its library: torch.library.define{wanted!r}"
            )
            yield Finding("error", "no-kernel", tuple(nodes), message)
        else:
            message = (
                f"{calls}, and this host's runtime has no kernel for it. So here it runs in "
                "PyTorch, and the program is checked piece by piece. Link your kernel into the "
                "device's runtime, or the .pte will not load."
            )
            yield Finding("warning", "custom-op", tuple(nodes), message)
