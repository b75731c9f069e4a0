"""What Arm's backend knows but does not return."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from executorch.backends.arm.ethosu.backend import EthosUBackend
from executorch.backends.arm.vgf.backend import VgfBackend
from executorch.exir.backend.utils import WhyNoPartitionReporter
from torch import fx

from hetq.upstream.arm_rescales import recording
from hetq.upstream.patching import wrapped


@contextmanager
def listening(
    rejections: list[tuple[fx.Node, str]], tosa: dict[bytes, bytes], rescales: dict[bytes, Any]
) -> Iterator[None]:
    """Records why nodes are rejected, and the TOSA and the rescales behind compiled bytes."""

    def reject(original: Any, reporter: Any, node: fx.Node, reason: str) -> None:
        rejections.append((node, reason))
        original(reporter, node, reason)

    def vela(original: Any, flatbuffer: bytes, compile_spec: Any) -> Any:
        result = original(flatbuffer, compile_spec)
        tosa[result.processed_bytes] = flatbuffer
        rescales[result.processed_bytes] = rescales[flatbuffer]
        return result

    def convert(original: Any, flatbuffer: bytes, *args: Any, **kwargs: Any) -> bytes:
        tosa[vgf := original(flatbuffer, *args, **kwargs)] = flatbuffer
        rescales[vgf] = rescales[flatbuffer]
        return vgf

    with (
        wrapped(VgfBackend, "_compile_tosa_flatbuffer", convert),
        recording(rescales),
        wrapped(WhyNoPartitionReporter, "report_reject", reject),
        wrapped(EthosUBackend, "_compile_tosa_flatbuffer", vela),
    ):
        yield
