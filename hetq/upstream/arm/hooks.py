"""What Arm's backend knows but does not return."""

import csv
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ethosu.vela import stats_writer
from executorch.backends.arm.ethosu.backend import EthosUBackend
from executorch.backends.arm.vgf.backend import VgfBackend
from executorch.exir.backend.utils import WhyNoPartitionReporter
from torch import fx

from hetq.results.needs import Memory
from hetq.results.result import Estimate, Footprint
from hetq.upstream.arm.rescales import recording
from hetq.upstream.patching import wrapped


@contextmanager
def listening(
    rejections: list[tuple[fx.Node, str]],
    tosa: dict[bytes, bytes],
    rescales: dict[bytes, Any],
    estimates: dict[bytes, Estimate],
) -> Iterator[None]:
    """Records why nodes are rejected, and the TOSA, rescales and estimate of compiled bytes."""
    summaries: list[dict[str, str]] = []

    def reject(original: Any, reporter: Any, node: fx.Node, reason: str) -> None:
        rejections.append((node, reason))
        original(reporter, node, reason)

    def vela(original: Any, flatbuffer: bytes, compile_spec: Any) -> Any:
        result = original(flatbuffer, compile_spec)
        tosa[result.processed_bytes] = flatbuffer
        rescales[result.processed_bytes] = rescales[flatbuffer]
        estimates[result.processed_bytes] = _estimate(summaries.pop(), result.processed_bytes)
        return result

    def summarize(original: Any, path: str, *figures: Any) -> None:
        original(path, *figures)
        # ExecuTorch deletes the folder that Vela writes this into.
        with Path(path).open(newline="") as file:
            summaries.extend(csv.DictReader(file))

    def convert(original: Any, flatbuffer: bytes, *args: Any, **kwargs: Any) -> bytes:
        tosa[vgf := original(flatbuffer, *args, **kwargs)] = flatbuffer
        rescales[vgf] = rescales[flatbuffer]
        return vgf

    with (
        wrapped(VgfBackend, "_compile_tosa_flatbuffer", convert),
        recording(rescales),
        wrapped(WhyNoPartitionReporter, "report_reject", reject),
        wrapped(EthosUBackend, "_compile_tosa_flatbuffer", vela),
        wrapped(stats_writer, "write_summary_metrics_csv_common", summarize),
    ):
        yield


def _estimate(row: dict[str, str], stream: bytes) -> Estimate:
    """`row` is Vela's summary, whose sizes are in KiB."""

    def used(area: str) -> int:
        return round(1024 * float(row[f"{area}_memory_used"]))

    blocks = dict(_blocks(stream))
    weights, tensors = (_memory(row, f"{what}_storage_area") for what in ("weights", "feature_map"))
    scratch = int.from_bytes(blocks["scratch_size"], "little")
    cache = 0 if tensors == "sram" else used("sram")
    return Estimate(
        "Vela",
        float(row["inference_time"]),
        round(float(row["cycles_total"])),
        used("sram"),
        used("on_chip_flash") + used("off_chip_flash") + used("dram"),
        float(row["core_clock"]) / 1e6,
        Footprint(len(blocks["weight_data"]), weights, scratch, tensors, cache),
    )


def _memory(row: dict[str, str], column: str) -> Memory:
    """Where weights share the SRAM, Vela calls their part on-chip flash, of the SRAM's speed."""
    area = row[column].lower()
    alias = area == "on-chip flash" and row["on_chip_flash_bandwidth"] == row["sram_bandwidth"]
    return "sram" if area == "sram" or alias else "dram" if area == "dram" else "flash"


def _blocks(stream: bytes) -> Iterator[tuple[str, bytes]]:
    """Each has a name, a length and 12 more bytes, and then its data, padded to 16 bytes."""
    header, start = struct.Struct("<16sI12x"), 0
    while start < len(stream):
        name, size = header.unpack_from(stream, start)
        start += header.size
        yield name.rstrip(b"\0").decode(), stream[start : start + size]
        start += size + -size % 16
