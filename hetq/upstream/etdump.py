"""Reading an ETDump. ExecuTorch's own reader is in `devtools`, which takes seconds to import."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from executorch.exir._serialize._flatbuffer import _flatc_decompile
from executorch.extension.pybindings import portable_lib

from hetq.errors import InputError


@dataclass(frozen=True)
class Instruction:
    """One that the runtime ran."""

    number: int
    kernel: str | None
    """Such as `add.out`. None for a delegate's call."""
    ticks: int


def runs(etdump: bytes) -> list[list[Instruction]]:
    """The calls of kernels and delegates in each recorded inference."""
    package = find_spec("executorch.devtools")
    assert package and package.origin
    schema = Path(package.origin).parent / "etdump" / "etdump_schema_flatcc.fbs"
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "dump.bin")).write_bytes(etdump)
        try:
            _flatc_decompile(folder, str(schema), str(file), ["--size-prefixed"])
            blocks = json.loads(file.with_suffix(".json").read_bytes()).get("run_data", ())
        except (subprocess.CalledProcessError, ValueError):
            raise InputError("The file is not an ETDump, or is cut short.") from None
    found = []
    for block in blocks:
        events = [e["profile_event"] for e in block.get("events", ()) if "profile_event" in e]
        kernels = {
            event["instruction_id"]: event["name"].removeprefix("native_call_")
            for event in events
            if event.get("name", "").startswith("native_call_")
        }
        found.append(
            [
                Instruction(
                    number := event["instruction_id"],
                    None if event["name"] == "DELEGATE_CALL" else kernels.get(number, ""),
                    event.get("end_time", 0) - event.get("start_time", 0),
                )
                for event in events
                if event.get("name") in ("DELEGATE_CALL", "OPERATOR_CALL")
            ]
        )
    return [_checked(run) for run in found if run]


def _checked(run: list[Instruction]) -> list[Instruction]:
    if any(each.ticks < 0 for each in run):
        raise InputError(
            "In the ETDump a call ends before it starts, so the device's counter wrapped, as a "
            "32-bit one does within seconds. Reset it before the run, or record fewer inferences."
        )
    if not any(each.ticks for each in run):
        raise InputError(
            "Every call in the ETDump takes 0 ticks, so the runtime has no clock. On a Cortex-M "
            "that means a core without a PMU: give the runtime a timer in et_pal_current_ticks."
        )
    return run


def use_one_thread() -> None:
    """For the runtime's delegates. Safe only while no program is loaded."""
    portable_lib._unsafe_reset_threadpool(1)
