"""The findings that hetq makes both of its own programs and of those that it only reads."""

from collections import Counter
from collections.abc import Iterable

from hetq.graph.model import Graph
from hetq.results.result import Finding, Fix
from hetq.results.wording import count, naming

Nodes = tuple[str, ...]
MANY_DELEGATES = 3


def no_kernel(graph: Graph, nodes: Nodes, op: str) -> Finding:
    return Finding(
        "error",
        "no-kernel",
        nodes,
        f"{naming(graph, nodes)} needs {op}, which no target takes and for which "
        "ExecuTorch has no kernel, so the program would not load. "
        "Write it with other ops, or place it on a target that has it.",
    )


def quantized_on_portable(graph: Graph, nodes: Nodes, fixes: Iterable[Fix] = ()) -> Finding:
    return Finding(
        "warning",
        "quantized-on-portable",
        nodes,
        f"{naming(graph, nodes)}: quantized, but left on portable kernels, which "
        "dequantize, compute in float and quantize again. That costs time and gains nothing.",
        fixes=tuple(fixes),
    )


def dangling_qdq(
    graph: Graph, nodes: Nodes, number: int, where: str = "", portable: bool = True
) -> Finding:
    outcome = (
        "no delegate. They run on portable kernels, so the runtime must link the quantized "
        "kernel library."
        if portable
        else "a delegate that neither makes nor reads the tensor, so it is copied for nothing."
    )
    message = (
        f"{count(number, 'q/dq op')} next to {naming(graph, nodes)}{where} went into {outcome}"
    )
    return Finding("warning", "dangling-qdq", nodes, message)


def split_region(target: str, delegates: int, nodes: Nodes, operators: Iterable[str]) -> Finding:
    kinds = Counter(operators).most_common(4)
    return Finding(
        "warning",
        "split-region",
        nodes,
        f"{target} is split into {delegates} delegates by ops that it does not "
        f"take: {', '.join(f'{op} ×{times}' for op, times in kinds)}.",
    )


def miscompile(graph: Graph, nodes: Nodes, target: str, db: float, wrong: bool) -> Finding:
    """One that is not `wrong` is only imprecise."""
    return Finding(
        "error" if wrong else "warning",
        "miscompile" if wrong else "imprecise",
        nodes,
        f"{target} {'miscompiles' if wrong else 'loses precision in'} {naming(graph, nodes)}: "
        f"the compiled delegate is {db:.1f} dB from a simulation of its own quantization, which "
        "rounding cannot explain.",
    )
