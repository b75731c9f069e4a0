"""The user's own command. The marked tests run ExecuTorch's real aarch64 runtime under qemu."""

import os
import shutil
import struct
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import platformdirs
import psutil
import pytest
import torch
from support import TARGETS, Net, kinds, samples
from torch import nn

import hetq
from hetq.backends.xnnpack.half import _convolution
from hetq.run.command import Command, CommandFailed

HALF = {"backend": "xnnpack", "quantization": "fp16"}
PLAIN = {"targets": {"plain": TARGETS["plain"]}, "default": "plain"}
LIBRARIES = (
    "",
    "_etdump",
    "_threadpool",
    "_backend_xnnpack",
    "_kernels_optimized",
    "_kernels_quantized",
)

FLAGS = "for a; do case $a in --inputs=*) i=${a#*=};; --output_file=*) o=${a#*=};; esac; done; "


def shell(script):
    """A command that has the input's file in `$i`, and the outputs' stem in `$o`."""
    return ["sh", "-c", FLAGS + script, "sh"]


def unchanged(command):
    """A model that gives what it takes, so that `cp` is a right runner for it."""
    made = Net(lambda m, x: x.abs()), (torch.rand(2, 8),)
    return hetq.open(made, [(torch.rand(2, 8),) for _ in range(3)], PLAIN, run_with=command)


def test_accuracy_is_that_of_the_commands_outputs():
    with unchanged(shell('cp "$i" "$o-0.bin"')) as project:
        right, costs = project.verify(), project.costs()
    with unchanged(shell('head -c 64 /dev/zero > "$o-0.bin"')) as project:
        zeros = project.verify()
    assert right.ok and right.accuracy.exact and right.accuracy.samples == 3
    assert right.accuracy.source == "measured by the command sh"
    assert "wrote no ETDump" in costs.notes[-1] and costs.device.sources == ()
    assert zeros.accuracy.sqnr_db == 0 and not zeros.pte and "device-differs" in kinds(zeros)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo no device >&2; exit 3", "exited with status 3"),
        ("kill -SEGV $$", "crashed: Segmentation fault"),
        ("true", "wrote no output-0.bin"),
        ('head -c 10 "$i" > "$o-0.bin"', "wrote 10 bytes to output-0.bin, which must have 64"),
    ],
)
def test_a_command_that_fails_is_an_error_in_its_own_words(script, words):
    with unchanged(shell(script)) as project:
        result = project.verify()
    [failure] = result.findings
    assert (failure.kind, result.pte, result.accuracy) == ("command-failed", None, None)
    assert words in failure.message and failure.detail == "no device" * ("echo" in script)


def test_a_hang_is_stopped_with_all_that_it_started(tmp_path):
    command = Command.parse(shell(f"sleep 60 & echo $! > {tmp_path}/pid; wait"))
    with (
        command.holding(b"", 0.5, lambda: True) as visit,
        pytest.raises(CommandFailed, match="did not finish"),
    ):
        visit.outputs([], {})
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() != psutil.STATUS_SLEEPING


def test_a_command_comes_only_from_the_caller():
    with pytest.raises(hetq.InputError, match="no such executable"):
        unchanged("./missing.sh --fast")
    with pytest.raises(hetq.InputError, match="unknown key"):
        hetq.open("demo:digits", plan=PLAIN | {"device": {"run_with": "true"}})


def test_an_etdump_takes_its_clock_from_the_profile_and_bad_ticks_are_refused(tmp_path):
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
    from test_costs import etdump_of

    with unchanged(None) as project:
        file = etdump_of(project.verify().pte, (torch.rand(2, 8),), tmp_path / "a.etdump", runs=1)
        events = deserialize_from_etdump_flatcc(raw := file.read_bytes()).run_data[-1].events
        [call] = (
            e.profile_event
            for e in events
            if e.profile_event and e.profile_event.name == "OPERATOR_CALL"
        )
        costs = project.costs(PLAIN | {"device": {"profile": "corstone-300"}}, etdump=raw)
        assert costs.device.seconds == pytest.approx((call.end_time - call.start_time) / 500e6)
        assert "500 MHz" in costs.notes[-1]
        for start, end, words in [(2**32 - 5, 7, "wrapped"), (0, 0, "takes 0 ticks")]:
            bad = raw.replace(struct.pack("<Q", call.start_time), struct.pack("<Q", start))
            bad = bad.replace(struct.pack("<Q", call.end_time), struct.pack("<Q", end))
            with pytest.raises(hetq.InputError, match=words):
                project.costs(etdump=bad)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2),
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=1, groups=2),
        nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2, bias=False),
    ],
)
def test_a_convolution_by_taps_is_torchs_own(layer):
    image = torch.randn(2, 4, *[7] * len(layer.kernel_size))
    geometry = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding
    with torch.no_grad():
        got = _convolution(image, layer.weight, layer.bias, *geometry, layer.groups)
        torch.testing.assert_close(got, layer(image))


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """Gives the command for a core."""
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64-static")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Needs a cross g++ and qemu")
    cache, folder = platformdirs.user_cache_path("hetq-tests"), tmp_path_factory.mktemp("arm")
    release = version("executorch").partition("+")[0]
    if not any(cache.glob(wheel := f"executorch-{release}-*aarch64.whl")):
        # The environment that the tests run in has no pip.
        subprocess.run([sys.executable, "-m", "venv", folder / "tools"], check=True)
        only = "--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_aarch64"
        pip = folder / "tools" / "bin" / "pip"
        subprocess.run([pip, "download", *only, f"executorch=={release}", "-d", cache], check=True)
    with zipfile.ZipFile(next(cache.glob(wheel))) as archive:
        wanted = "executorch/lib/", "executorch/include/"
        archive.extractall(folder, (name for name in archive.namelist() if name.startswith(wanted)))
    include, lib = folder / "executorch" / "include", folder / "executorch" / "lib"
    subprocess.run(
        [
            *("aarch64-linux-gnu-g++", "-w", "-std=c++17", "-o", folder / "runner"),
            *("-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"),
            *(f"-I{include}", f"-I{include}/executorch/runtime/core/portable_type/c10"),
            Path(__file__).with_name("arm_runner.cpp"),
            *(f"-L{lib}", f"-Wl,-rpath,{lib},--no-as-needed"),
            *(f"-lexecutorch{name}" for name in LIBRARIES),
        ],
        check=True,
    )
    qemu = "qemu-aarch64-static -L /usr/aarch64-linux-gnu"
    return lambda core: f"{qemu} -cpu {core} {folder / 'runner'}"


def deep():
    body = nn.Sequential(nn.Conv2d(8, 64, 3), nn.ReLU(), nn.Conv2d(64, 32, 3), nn.ReLU())
    head = nn.Sequential(nn.Flatten(), nn.Linear(32 * 36, 256), nn.ReLU(), nn.Linear(256, 64))
    return Net(lambda m, x: m.head(m.body(x)), body=body, head=head), (torch.randn(1, 8, 10, 10),)


@pytest.mark.extras
@pytest.mark.parametrize(("body", "head"), [("half", "half"), ("half", "float"), ("cpu", "half")])
def test_the_default_verification_agrees_with_a_real_arm_runtime(on_arm, body, head):
    made = deep()
    rules = [{"target": body, "modules": ["body"]}]
    plan = {"targets": TARGETS | {"half": HALF}, "default": head, "rules": rules}
    data = samples(made[1], 4)
    with hetq.open(made, data, plan) as project:
        default, host = project.verify(), project.try_plan(plan | {"device": {"profile": "host"}})
    with hetq.open(made, data, plan, run_with=on_arm("neoverse-n1")) as project:
        arm, costs = project.verify(), project.costs()
    figures = [result.accuracy.sqnr_db for result in (default, arm, host)]
    assert arm.ok and arm.pte == default.pte and "device-differs" not in kinds(arm)
    assert (default.accuracy.measured_on, arm.accuracy.measured_on) == ("simulated", "command")
    assert figures[0] == pytest.approx(figures[1], abs=6)
    assert host.accuracy.measured_on == "runtime" and (
        body == "cpu" or figures[2] > figures[1] + 10
    )
    assert costs.device.complete and costs.device.seconds > 0
    assert costs.device.sources == ("measured by the command qemu-aarch64-static",)


@pytest.mark.extras
def test_integer_ends_and_several_outputs_pass_through_a_real_arm_runtime(on_arm):
    net = Net(lambda m, x, y: (m.a(x), m.b(y)), a=nn.Conv2d(3, 4, 3), b=nn.Linear(8, 5))
    made = net, (torch.randn(1, 3, 6, 6), torch.randn(2, 8))
    plan, data = {"targets": TARGETS, "default": "cpu", "quantized_io": True}, samples(made[1], 3)
    figures = []
    for command in (None, on_arm("cortex-a53")):
        with hetq.open(made, data, plan, run_with=command) as project:
            figures.append((result := project.verify()).accuracy.outputs_db)
    assert len(result.quantized_io) == 4 and figures[1] == pytest.approx(figures[0], abs=0.5)
