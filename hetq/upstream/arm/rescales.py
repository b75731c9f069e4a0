"""The RESCALE ops that Arm's passes insert, read as each is written to the TOSA flatbuffer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tosa_serializer
from executorch.backends.arm.operators import op_tosa_rescale
from executorch.backends.arm.tosa.backend import TOSABackend
from torch import fx

from hetq.ir.origin import origins
from hetq.results.result import Rescale
from hetq.upstream.patching import wrapped

_ACCUMULATORS = ("CONV", "MATMUL")
_MOVES = ("view", "permute", "TRANSPOSE", "RESHAPE", "repeat")


@contextmanager
def recording(rescales: dict[bytes, tuple[Rescale, ...]]) -> Iterator[None]:
    """Fills `rescales`, by each delegate's TOSA."""
    found: list[Rescale] = []
    marks: dict[fx.Graph, dict[fx.Node, str | None]] = {}
    factors: list[Any] = []

    def fixed_point(original: Any, *args: Any) -> Any:
        factors[:] = original(*args)
        return tuple(factors)

    def build(original: Any, visitor: Any, **given: Any) -> None:
        original(visitor, **given)
        node = given["node"]
        if node.graph not in marks:
            marks[node.graph] = origins(node.graph)
        source, result = (
            tosa_serializer.DType(given[side].dtype).name.lower()
            for side in ("input_node", "output")
        )
        found.append(
            Rescale(
                marks[node.graph][node] or "",
                source,
                result,
                tuple(given["scale"]),
                *map(tuple, factors),  # type: ignore[arg-type]
                int(given["input_zp"][0]),  # type: ignore[call-arg]
                int(given["output_zp"][0]),
                *_purpose(node, source, result),
            )
        )

    def serialize(original: Any, *args: Any) -> Any:
        found.clear()
        result = original(*args)
        rescales[result.processed_bytes] = tuple(found)
        return result

    with (
        wrapped(op_tosa_rescale, "_compute_multiplier_and_shift", fixed_point),
        wrapped(op_tosa_rescale.RescaleVisitor, "_build_rescale", build),
        wrapped(TOSABackend, "_preprocess", serialize),
    ):
        yield


def _purpose(node: fx.Node, source: str, result: str) -> tuple[str, str]:
    before, after = node.all_input_nodes[0], next(iter(node.users))
    while before.op == "call_function" and any(move in _name(before) for move in _MOVES):
        before = before.all_input_nodes[0]
    while after.op == "call_function" and any(move in _name(after) for move in _MOVES):
        after = next(iter(after.users))
    in_body = any(key.startswith("tosa_tensor_name") for key in node.meta)
    if in_body and before.op == "placeholder" and result != "int32":
        return "body-input", "It puts an operand on the grid that the body was quantized for."
    if in_body and after.op == "output" and source not in ("int32", "int48"):
        return "body-output", "It puts the body's result on the grid of the control flow op."
    if any(kind in _name(before) for kind in _ACCUMULATORS):
        return "accumulator", "It brings the sums of products to the output's grid."
    if result == "int32":
        return "widen", f"{_name(after)} works in int32, so its operand is widened and scaled."
    if source in ("int32", "int48"):
        return "narrow", f"It brings the int32 result of {_name(before)} to the output's grid."
    return "requantize", "It stands for a dequantize and a quantize with different qparams."


def _name(node: fx.Node) -> str:
    parts = getattr(node.target, "__name__", "the input").split(".")
    return parts[-2] if len(parts) > 1 else parts[0]
