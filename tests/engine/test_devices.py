"""Profiles, and what a plan must do to fit one. The `.pte` is read by ExecuTorch's own reader."""

import json
import os
from pathlib import Path

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from support import TARGETS, Net, kinds, samples
from torch import nn
from torch.export import Dim

import hetq
from hetq.analysis.fitting import lacks, on_device, plan_for
from hetq.backends import devices, registry
from hetq.plan import load_plan

BOARD = {
    "title": "My board",
    "source": "Its data sheet",
    "backends": {"xnnpack": {}},
    "kernels": ["quantized", "aten::tanh.out"],
    "targets": {"cpu": {"backend": "xnnpack", "quantization": "none"}},
    "default": "cpu",
}


def small():
    net = Net(lambda m, x: m.b(m.a(x).relu()), a=nn.Linear(16, 16), b=nn.Linear(16, 4))
    return net, (torch.randn(1, 16),)


def opened(plan, made=None):
    made = made or small()
    return hetq.open(made, samples(made[1], 2), plan)


def split(first, second="cpu", **more):
    targets = {name: TARGETS[name] for name in (first, second)}
    rules = [{"target": first, "modules": ["a"]}]
    return {"targets": targets, "default": second, "rules": rules, **more}


def saved(folder, name="board", **changes):
    (file := folder / f"{name}.json").write_text(json.dumps(BOARD | changes))
    return str(file)


@pytest.mark.parametrize("name", list(devices.known()))
def test_each_device_has_its_own_targets(name):
    profile = devices.load_profile(name)
    assert list(lacks(profile, registry.adapters(plan_for(name)))) == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"kernel": []}, "kernel: unknown key. Did you mean 'kernels'"),
        ({"memory": {"sram": 1}}, "memory.sram: unknown key. Did you mean 'sram_bytes'"),
        ({"memory": {"sram_bytes": "2 MB"}}, "memory.sram_bytes: .*integer"),
        ({"default": "cpus"}, "unknown target 'cpus'"),
        ({"backends": {}}, "'xnnpack' is not among the backends"),
        ({"source": ""}, "source"),
    ],
)
def test_a_mistake_in_a_profile_is_named(tmp_path, changes, words):
    with pytest.raises(hetq.InputError, match=words):
        devices.load_profile(saved(tmp_path, **changes))


def test_a_profile_in_the_data_folder_is_known_and_a_broken_one_hides_none(tmp_path, monkeypatch):
    monkeypatch.setenv("HETQ_DATA_DIR", str(tmp_path))
    (folder := tmp_path / "devices").mkdir()
    (folder / "mine.json").write_text(json.dumps(BOARD), encoding="utf-16")
    (folder / "torn.json").write_text("{")
    assert {"mine", "host"} <= devices.known().keys() and "torn" not in devices.known()
    assert "torn.json is not valid JSON" in devices.broken()[0]
    with pytest.raises(hetq.InputError, match=r"device\.profile .* Did you mean 'mine'"):
        registry.adapters(load_plan(split("u85", device={"profile": "mien"})))


def test_picking_a_device_keeps_each_rule_on_a_target_like_its_own():
    rules = [{"target": name, "modules": [name]} for name in ("tosa", "float", "dynamic")]
    plan = {"targets": TARGETS, "default": "cpu", "rules": rules}
    moved = on_device(load_plan(plan | {"require": {"no_fallback": ["tosa"]}}), "corstone-300")
    assert [rule.target for rule in moved.rules] == ["npu", "cpu_float", "cpu"]
    assert load_plan(moved.to_dict()).require.no_fallback == ("npu",)
    assert [rule.target for rule in on_device(moved, "host").rules] == ["cpu", "cpu_float", "cpu"]


def test_a_target_that_the_device_lacks_is_an_error_before_anything_is_compiled():
    def errors(plan, device):
        with opened(plan | {"device": {"profile": device}}) as project:
            found = project.predict(wait=False).findings
        return " ".join(each.message for each in found if each.severity == "error")

    assert "has no XNNPACK backend" in errors(split("u55"), "corstone-300")
    assert 'not "ethos-u85-256"' in errors(split("u85", "plain"), "corstone-300")
    assert errors(split("u55", "plain"), "corstone-300") == ""
    two = split("u55", "u85")
    two["targets"]["u85"] = {"backend": "ethos-u", "options": {"target": "ethos-u55-256"}}
    assert "has one Arm Ethos-U" in errors(two, "corstone-300")


def test_a_kernel_or_the_memory_that_the_device_lacks_is_an_error(tmp_path):
    made = Net(lambda m, x: x.tanh().erf()), (torch.randn(1, 64),)
    plan = {"targets": {"plain": TARGETS["plain"]}, "default": "plain"}
    with opened(plan | {"device": {"profile": saved(tmp_path)}}, made) as project:
        [lack] = project.verify().findings
        tight = saved(tmp_path, "tight", kernels=["portable"], memory={"dram_bytes": 500})
        [full] = project.try_plan(plan | {"device": {"profile": tight}}).findings
    assert (lack.severity, lack.nodes) == ("error", ("erf",)) and "aten::erf.out" in lack.message
    assert (full.severity, full.kind) == ("error", "does-not-fit")


@pytest.mark.extras
def test_a_u85_beside_xnnpack_is_compiled_for_linux_and_other_mixes_run_nowhere():
    with opened(split("u85")) as project:
        linux, bare, none = (
            project.try_plan(plan) for plan in (split("u85"), split("u85", "plain"), split("u55"))
        )
    assert b"COP2" in linux.pte and b"COP1" not in linux.pte and b"COP1" in bare.pte
    assert (linux.needs.devices, bare.needs.devices) == (("ethos-u85-linux",), ("corstone-320",))
    assert none.ok and none.needs.devices == () and "no-device" in kinds(none)
    assert "no-device" not in kinds(linux)


def ethos(**options):
    return split("u55", "plain") | {
        "targets": {"u55": {"backend": "ethos-u", "options": options}, "plain": TARGETS["plain"]}
    }


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"system_config": "Ethos_U55_Deep"}, "Did you mean 'Ethos_U55_Deep_Embedded'"),
        ({"memory_mode": "Shared"}, "Did you mean 'Shared_Sram'"),
        ({"config_ini": "missing.ini"}, "no .ini file"),
        ({"extra_flags": "--output-dir=out"}, "does not pass --output-dir"),
        ({"extra_flags": ["--optimise", "Size", "other.tosa"]}, "does not pass other.tosa"),
        ({"extra_flags": ["--cop-format=COP2"]}, "option direct_drive"),
    ],
)
def test_velas_settings_are_checked_with_the_plan(options, words):
    with pytest.raises(hetq.InputError, match=words):
        registry.adapters(load_plan(ethos(**options)))


@pytest.mark.extras
def test_vela_takes_a_file_of_the_users_own_and_its_times_state_their_clock(tmp_path):
    import ethosu

    stock = Path(next(iter(ethosu.__path__)), "config_files", "Arm", "vela.ini").read_text()
    mine = "\n[System_Config.Mine]\ninherit=System_Config.Ethos_U55_High_End_Embedded\n"
    options = {"target": "ethos-u55-128", "system_config": "Mine", "extra_flags": "--optimise Size"}
    plan = ethos(config_ini=os.fspath(file := tmp_path / "board.ini"), **options)
    for mhz in (400, 100):
        file.write_text(f"{stock}{mine}core_clock={mhz}e6\n")
        with opened(plan) as project:
            [span] = (each for each in project.costs().spans if each.estimate)
            pte = project.verify().pte
        assert span.device.source == f"estimated by Vela at {mhz} MHz"
        assert span.device.seconds == pytest.approx(span.estimate.cycles / mhz / 1e6, rel=0.01)
    assert b"--optimise Size" in pte


def dynamic(made):
    module, (x,) = made
    batch = ({0: Dim("batch", max=4)},)
    return torch.export.export(module, (x.repeat(2, 1),), dynamic_shapes=(batch,))


@pytest.mark.extras
def test_vulkan_is_told_of_dynamic_sizes():
    plan, data = (
        {"targets": {"gpu": {"backend": "vulkan"}}, "default": "gpu"},
        [(torch.randn(2, 16),)],
    )

    def told(model, given):
        with hetq.open(model, given, plan) as project:
            [method] = deserialize_pte_binary(project.verify().pte).program.execution_plan
        specs = (spec for delegate in method.delegates for spec in delegate.compile_specs)
        return {spec.key: spec.value for spec in specs}.get("require_dynamic_shapes")

    assert told(dynamic(small()), data) == b"\x01"
    assert told(small(), [(torch.randn(1, 16),)]) is None


def test_dynamic_sizes_are_said_to_take_core_ml_off_the_neural_engine():
    def found(model):
        with hetq.open(model, plan=plan_for("apple")) as project:
            project.place("npu", modules=["a"])
            return kinds(project.predict(wait=False))

    assert "Neural Engine" in found(dynamic(small()))["dynamic-size"].message
    assert "dynamic-size" not in found(small())
