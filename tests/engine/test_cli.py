import json
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import cnn, on_runtime, plan, samples

import hetq
from hetq.cli import main


@pytest.fixture
def hetq_in(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a model, data and a plan. Gives its status and output."""
    module, example = cnn()
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(module, example), "model.pt2")
    np.savez("data.npz", np.stack([sample[0].numpy() for sample in samples(example)]))
    (tmp_path / "plan.json").write_text(json.dumps(plan(float=["b"])))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["hetq", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_build_writes_the_pte_and_the_report(hetq_in, tmp_path):
    status, printed = hetq_in(
        "build model.pt2 --plan plan.json --data data.npz -o m.pte --report r.json"
    )
    report = json.loads((tmp_path / "r.json").read_text())
    assert (status, report["version"], report["ok"]) == (0, 1, True)
    assert f"{report['accuracy']['sqnr_db']:.1f} dB" in printed
    assert [delegate["target"] for delegate in report["delegates"]] == ["cpu", "float", "cpu"]
    assert (
        report["boundaries"][0].items()
        >= {"tensor": "relu__1", "from": "cpu", "to": "float", "kind": "float"}.items()
    )
    assert (
        report["nodes"][1].items()
        >= {
            "name": "conv2d_1",
            "module": "a.conv1",
            "op": "aten.conv2d.default",
            "requested": "cpu",
            "actual": "cpu",
            "reason": None,
        }.items()
    )
    assert on_runtime((tmp_path / "m.pte").read_bytes())(torch.randn(1, 3, 8, 8))[0].shape == (
        1,
        10,
    )


BAD_PLANS = [
    ({"default": "cpuu"}, "Did you mean 'cpu'?"),
    ({"rules": [{"target": "cpu", "modules": ["stme"]}]}, "Did you mean 'stem'?"),
    ({"rules": [{"target": "cpu", "nodes": ["conv2d1"]}]}, "Did you mean 'conv2d_1'?"),
    ({"rules": [{"target": "cpu", "ops": ["linaer"]}]}, "Did you mean 'linear'?"),
    ({"targets": {"cpu": {"backend": "xnpack"}}}, "Did you mean 'xnnpack'?"),
    ({"targets": {"cpu": {"backend": "tosa", "quantization": "a16w4"}}}, "Did you mean 'a16w8'?"),
    ({"targets": {"cpu": {"backend": "ethos-u", "options": {"target": "u85"}}}}, "ethos-u85-256"),
]


@pytest.mark.parametrize(("change", "said"), BAD_PLANS)
def test_a_bad_plan_exits_with_2_and_leaves_the_output(hetq_in, tmp_path, change, said):
    (tmp_path / "plan.json").write_text(json.dumps({**plan(), **change}))
    (tmp_path / "m.pte").write_bytes(b"earlier")
    status, printed = hetq_in("build model.pt2 --plan plan.json -o m.pte")
    assert status == 2
    assert said in printed
    assert (tmp_path / "m.pte").read_bytes() == b"earlier"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("build gone.pt2 --plan plan.json -o m.pte", "gone.pt2"),
        ("build model.pt2 --plan plan.json -o nowhere/m.pte", "no folder"),
        ("build model.pt2 --plan plan.json -o model.pt2", "also an input"),
        ("check model.pt2 --plan plan.json --data plan.json", "plan.json"),
        ("diagnose model.pt2 --backend ethosu", "Did you mean 'ethos-u'?"),
        ("biuld model.pt2", "No such command"),
    ],
)
def test_bad_arguments_exit_with_2(hetq_in, line, said):
    status, printed = hetq_in(line)
    assert status == 2
    assert said in printed


def test_check_exits_with_1_under_the_floor(hetq_in, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps({**plan(), "require": {"min_sqnr_db": 99}}))
    status, printed = hetq_in("check model.pt2 --plan plan.json")
    assert status == 1
    assert "min_sqnr_db" in printed


def test_diagnose_explains_each_fallback(hetq_in):
    status, printed = hetq_in("diagnose demo:digits --backend xnnpack:none")
    assert status == 0
    assert "layer_norm (train.py:" in printed


def test_inspect_and_backends_print_json(hetq_in):
    model = json.loads(hetq_in("inspect model.pt2 --json")[1])
    assert "a.conv1" in model["modules"]
    assert model["nodes"][0]["macs"] == 8 * 8 * 8 * 27
    assert "a.conv1" in hetq_in("inspect model.pt2")[1]
    assert {"xnnpack", "ethos-u", "tosa", "portable"} <= {
        b["name"] for b in json.loads(hetq_in("backends --json")[1])
    }


@pytest.mark.parametrize("line", ["--help", "backends", "build m.pt2 --plan plan.json -o m.pte"])
def test_help_and_plan_errors_do_not_import_torch(tmp_path, line):
    (tmp_path / "plan.json").write_text('{"targets": {"a": {"backend": "nope"}}, "default": "a"}')
    command = [sys.executable, "-X", "importtime", "-m", "hetq", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == (2 if "build" in line else 0)
    assert " typer\n" in done.stderr
    assert " torch\n" not in done.stderr


def test_auto_writes_a_plan_that_builds_or_else_the_nearest(hetq_in, tmp_path):
    targets = {name: plan()["targets"][name] for name in ("cpu", "float")}
    (tmp_path / "two.json").write_text(json.dumps({"targets": targets, "default": "cpu"}))
    auto = "auto model.pt2 --plan two.json --data data.npz -o found.json"
    status, printed = hetq_in(f"{auto} --min-sqnr 50 --report r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert status == 0 and "measured on this host" in printed
    assert report["accuracy"]["sqnr_db"] >= 50 and report["search"]["candidates"]
    assert hetq_in("build model.pt2 --plan found.json --data data.npz -o m.pte")[0] == 0

    status, printed = hetq_in(f"{auto} --min-sqnr 50 --max-size 100")
    assert status == 1 and "nearest" in printed and "max_pte_bytes" in printed
    assert hetq_in("check model.pt2 --plan found.json --data data.npz")[0] == 1
    assert hetq_in(auto)[0] == 2
    assert "also an input" in hetq_in("auto model.pt2 --plan two.json --min-sqnr 9 -o two.json")[1]


def test_cost_and_diff_name_their_clocks(hetq_in, tmp_path):
    (tmp_path / "npu.json").write_text(json.dumps(plan(u85=["b"])))
    status, printed = hetq_in("cost model.pt2 --plan npu.json --data data.npz --report r.json")
    assert status == 0 and "estimated by Vela" in printed and "device.cpu" in printed
    assert len(json.loads((tmp_path / "r.json").read_text())["cost"]["regions"]) == 3
    assert hetq_in("cost model.pt2 --plan npu.json --etdump absent.etdump")[0] == 2
    status, printed = hetq_in("diff plan.json npu.json model.pt2 --data data.npz")
    assert status == 0 and "Time on this host" in printed and "unknown" in printed


@pytest.mark.parametrize(
    "line",
    [
        "build net.py:make --plan plan.json -o net.py",
        "build net:make --plan plan.json -o net.py",
        "check net.py:make --plan plan.json --report linked.py",
        "check model.pt2 --plan plan.json --metric net.py:make --report net.py",
        "build model.pt2 --plan plan.json --data folder -o folder/0.npy",
        "diagnose net.py:make --backend xnnpack --report net.py",
        f"build model.pt2 --plan plan.json -o {'m' * 300}.pte",
    ],
    ids=lambda line: line[:70],
)
def test_no_output_destroys_an_input(hetq_in, tmp_path, line):
    source = "import torch\ndef make(*_): return torch.nn.ReLU(), (torch.ones(2),)"
    (tmp_path / "net.py").write_text(source)
    (tmp_path / "plan.json").write_text(json.dumps(plan()))
    (tmp_path / "linked.py").hardlink_to(tmp_path / "net.py")
    (tmp_path / "folder").mkdir()
    np.save("folder/0.npy", np.ones((1, 3, 8, 8), np.float32))
    status, printed = hetq_in(line)
    sys.modules.pop("net", None)
    assert (status, "Cannot write" in printed) == (2, True), printed
    assert (tmp_path / "net.py").read_text() == source
    assert np.load("folder/0.npy").all()


def test_python_does_not_build_over_the_open_model_and_takes_a_long_name(hetq_in, tmp_path):
    with hetq.open("model.pt2", "data.npz", "plan.json") as project:
        with pytest.raises(hetq.InputError, match="also an input"):
            project.build(tmp_path / "model.pt2")
        assert project.build(name := "m" * 250).pte == (tmp_path / name).read_bytes()


def test_a_full_temporary_folder_is_a_clear_error(hetq_in):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with hetq.open("model.pt2", None, "plan.json") as project:
        for action in (project.lower, lambda: project.set_data("data.npz")):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            try:
                with pytest.raises(hetq.HetqError, match="TMPDIR"):
                    action()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_metric_shows_in_check_and_in_diff(hetq_in, tmp_path):
    (tmp_path / "m.py").write_text("def top(outputs): return max(y.max() for y in outputs)")
    (tmp_path / "other.json").write_text(json.dumps(plan("float")))
    common = "model.pt2 --data data.npz --metric m.py:top"
    _, printed = hetq_in(f"check {common} --plan plan.json --report r.json")
    value = json.loads((tmp_path / "r.json").read_text())["accuracy"]["metric"]["value"]
    assert f"top: {value:.4g} (float: " in printed
    assert f"{value:.4g}" in hetq_in(f"diff plan.json other.json {common}")[1]


def test_an_unchanged_build_needs_no_torch_and_any_change_builds_again(hetq_in, tmp_path):
    line = "build model.pt2 --plan plan.json --data data --report r.json -o m.pte"
    (tmp_path / "data").mkdir()
    (tmp_path / "data.npz").rename(tmp_path / "data" / "1.npz")

    def built():
        (tmp_path / "m.pte").unlink(missing_ok=True)
        assert hetq_in(line)[0] == 0
        return (tmp_path / "m.pte").read_bytes(), (tmp_path / "r.json").read_text()

    seen = [built()]
    (tmp_path / "m.pte").unlink()
    code = "import sys; sys.modules['torch'] = None; from hetq.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, *line.split()], check=True, capture_output=True)
    assert ((tmp_path / "m.pte").read_bytes(), (tmp_path / "r.json").read_text()) == seen[0]

    np.savez("data/2.npz", np.full((1, 1, 3, 8, 8), 5, np.float32))
    seen.append(built())
    np.savez("data/2.npz", np.full((1, 1, 3, 8, 8), 6, np.float32))
    seen.append(built())
    torch.export.save(torch.export.export(*cnn()), "model.pt2")
    seen.append(built())
    (tmp_path / "plan.json").write_text(json.dumps(plan()))
    seen.append(built())
    assert len({pte for pte, _ in seen}) == len(seen)
