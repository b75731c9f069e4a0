"""What Arm's backend knows but does not return."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ethosu.vela import stats_writer
from executorch.backends.arm.ethosu.backend import EthosUBackend
from executorch.backends.arm.vgf.backend import VgfBackend
from executorch.exir.backend.utils import WhyNoPartitionReporter
from torch import fx

from hetq.results.result import Estimate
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
    summaries: list[Estimate] = []

    def reject(original: Any, reporter: Any, node: fx.Node, reason: str) -> None:
        rejections.append((node, reason))
        original(reporter, node, reason)

    def vela(original: Any, flatbuffer: bytes, compile_spec: Any) -> Any:
        result = original(flatbuffer, compile_spec)
        tosa[result.processed_bytes] = flatbuffer
        rescales[result.processed_bytes] = rescales[flatbuffer]
        estimates[result.processed_bytes] = summaries.pop()
        return result

    def summarize(original: Any, path: str, *figures: Any) -> None:
        original(path, *figures)
        summaries.append(_estimate(path))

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


def _estimate(summary: str) -> Estimate:
    """Vela writes its summary into a folder that ExecuTorch then deletes. Sizes are in KiB."""
    with Path(summary).open(newline="") as file:
        [row] = csv.DictReader(file)

    def used(area: str) -> int:
        return round(1024 * float(row[f"{area}_memory_used"]))

    return Estimate(
        "Vela",
        float(row["inference_time"]),
        round(float(row["cycles_total"])),
        used("sram"),
        used("on_chip_flash") + used("off_chip_flash") + used("dram"),
    )
