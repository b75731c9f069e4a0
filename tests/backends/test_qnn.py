"""Hexagon: compiled by Qualcomm's libraries and run on its emulator, or simulated without them."""

import json
import os
import subprocess
import sys
from concurrent.futures import Executor
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from typing import get_args

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from support import TARGETS, Net, cnn, kinds, norm, samples, sqnr, transformer
from test_exports import run_script
from test_reproducers import of_a_sound_backend
from test_scripts import WITH_PYDANTIC, outline
from torch import nn

import hetq
from hetq.backends import registry
from hetq.backends.qnn import Soc, libraries
from hetq.compile.job import Lower
from hetq.errors import InputError
from hetq.jobs.pool import shared_workers
from hetq.plan import Target

pytestmark = pytest.mark.extras
INSTALLED = libraries.find().folder or any(distributions(name=libraries.PACKAGE))
compiled = pytest.mark.skipif(not INSTALLED, reason="needs hetq[qnn]")
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
RUN = """
import sys
sys.modules["hetq"] = None
import torch
from executorch.runtime import Runtime
import executorch.kernels.quantized

program = Runtime.get().load_program(open("model.pte", "rb").read())
method = program.load_method("forward")
torch.save([method.execute(sample)[0].clone() for sample in torch.load("in.pt")], "out.pt")
"""
STOCK = """
import sys
sys.modules["hetq"] = None
import models, qnn_stock, torch

samples = torch.load("in.pt")
module = qnn_stock.quantized(torch.export.export(*models.resnet18()), samples)
open("model.pte", "wb").write(qnn_stock.lowered(module, samples[0]).to_executorch().buffer)
"""
OUTSIDE = """
from hetq.backends import Backend, integer_scheme
from hetq.backends.qnn import SimulatedHexagon, libraries

class Simulated(SimulatedHexagon):
    name = "simulated"

class Vendor(Backend):
    name, title, runs_on = "vendor", "Vendor", "emulator"
    schemes = {"int8": integer_scheme("uint8")}
    passes_integers = False

    def load_emulator(self):
        libraries.load()

    def specs(self):
        from executorch.backends.qualcomm.utils import utils

        libraries.load()
        htp = utils.generate_htp_compiler_spec(use_fp16=False)
        return utils.generate_qnn_executorch_compiler_spec(utils.QcomChipset.SM8650, htp)

    def manager(self):
        from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls

        return get_qnn_pass_manager_cls()()

    def quantizer(self):
        from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer

        libraries.load()
        return QnnQuantizer()

    def partitioner(self):
        from executorch.backends.qualcomm.partition.qnn_partitioner import QnnPartitioner

        return QnnPartitioner(self.specs())

    def context(self):
        from executorch.backends.qualcomm.utils.qnn_manager_lifecycle import QnnManagerContext

        return QnnManagerContext({"forward": self.specs()})

    def before_edge(self, program):
        return self.manager().transform_for_export_pipeline(program)

    def edge_passes(self, program):
        return self.manager().get_to_edge_transform_passes(program)

    def after_lowering(self, program):
        from hetq.backends.qnn.rounding import restore

        restore(program)
"""


@pytest.fixture
def outside(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_from_files", {})
    (file := tmp_path / "vendor.py").write_text(OUTSIDE)
    registry.register_file(file)


def plan(scheme="int8", default="npu", backend="qnn", options={}, **rules):
    npu = {"backend": backend, "quantization": scheme, "options": options}
    return {
        "targets": {"cpu": TARGETS["cpu"], "npu": npu, "npu2": npu},
        "default": default,
        "rules": [{"target": target, "modules": modules} for target, modules in rules.items()],
    }


def verified(made, chosen, data=None):
    with hetq.open(made, data or samples(made[1], 3), chosen) as project:
        result = project.verify()
    assert result.ok and "imprecise" not in kinds(result), result.findings
    return result


def without_hetq(script, folder, data):
    torch.save(data, folder / "in.pt")
    env = os.environ | {"LD_LIBRARY_PATH": str(libraries.find().folder)}
    env["PYTHONPATH"] = os.pathsep.join([str(BENCHMARKS), *sys.path])
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]


def emulated(pte, folder, data):
    (folder / "model.pte").write_bytes(pte)
    without_hetq(RUN, folder, data)
    return torch.cat(torch.load(folder / "out.pt"))


def listed(**variables):
    command = [sys.executable, "-m", "hetq", "backends", "--json"]
    printed = subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
    return next(info for info in json.loads(printed.stdout) if info["name"] == "qnn")


@compiled
@pytest.mark.parametrize(
    ("make", "scheme", "least_db"),
    [
        (cnn, "int8", 40),
        (cnn, "a16w4", 20),
        (cnn, "fp16", 60),
        (transformer, "int8", 30),
        (transformer, "a16w8", 45),
        (transformer, "fp16", 50),
    ],
)
def test_a_whole_model_is_one_delegate_that_agrees_with_its_simulation(make, scheme, least_db):
    result = verified(make(), plan(scheme))
    assert outline(result.pte)[0] == ["QnnBackend"] and len(outline(result.pte)[1]) == 1
    assert result.accuracy.measured_on == "reference" and result.accuracy.sqnr_db > least_db


@compiled
def test_the_soc_is_in_the_program():
    from executorch.backends.qualcomm.serialization import qc_schema, qc_schema_serialize

    assert set(get_args(Soc)) == {chip.name for chip in qc_schema.QcomChipset if chip}
    made = nn.Linear(4, 4).eval(), (torch.randn(1, 4),)
    for options, wanted in (({}, "SM8650"), ({"soc": "SM8550"}, "SM8550")):
        program = deserialize_pte_binary(verified(made, plan(options=options)).pte).program
        spec = program.execution_plan[0].delegates[0].compile_specs[0].value
        assert qc_schema_serialize.flatbuffer_to_option(spec).soc_info.soc_model.name == wanted
    with pytest.raises(InputError, match="option soc is 'SM1'"):
        registry.adapter(Target(backend="qnn", options={"soc": "SM1"}))


@compiled
def test_a_rejection_is_predicted_with_its_reason():
    net = Net(lambda m, x: m.a(x).erf().reshape(1, 1, 2, 2, 2, 1).sin(), a=nn.Linear(8, 8))
    with hetq.open((net, (x := torch.rand(1, 8),)), [(x,)], plan()) as project:
        predicted, confirmed = project.predict().nodes, project.lower().nodes
    for nodes in (predicted, confirmed):
        assert [node.actual for node in nodes.values()] == ["npu", *["portable"] * 3]
        assert "Hexagon has no erf operator" in nodes["erf"].reason
        assert "Rank 6" in nodes["sin"].reason


@compiled
def test_a_lone_batch_norm_and_a_pool_without_a_stride_are_repaired():
    net = Net(lambda m, x: m.norm(nn.functional.max_pool2d(x, 2)), norm=norm(4))
    net.norm.running_mean += 2
    result = verified((net, (torch.randn(1, 4, 8, 8),)), plan())
    assert {node.actual for node in result.nodes.values()} == {"npu"}
    assert result.accuracy.sqnr_db > 30


@compiled
def test_an_op_with_a_dynamic_size_falls_back():
    net, example = nn.Sequential(nn.Linear(4, 4)).eval(), (torch.randn(3, 4),)
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    program = torch.export.export(net, example, dynamic_shapes=shapes)
    result = verified(program, plan(default="cpu", npu=["0"]), samples(example))
    assert result.nodes["linear"].actual == "cpu"
    assert "with a dynamic shape" in result.nodes["linear"].reason


@compiled
@pytest.mark.parametrize(
    ("chosen", "handoff"),
    [
        (plan(npu2=["b"]), "direct"),
        (plan(default="cpu", npu=["b"]), "requantize"),
        (plan("a16w8", npu2=["b"]), "float"),
        (plan("fp16", default="cpu", npu=["b"]), "float"),
    ],
)
def test_8_bit_tensors_pass_as_integers(chosen, handoff):
    result = verified(cnn(), chosen)
    assert [boundary.kind for boundary in result.boundaries] == [handoff] * 2
    assert result.accuracy.sqnr_db > 40


@compiled
def test_a_tensor_that_is_also_wanted_in_float_passes_in_float():
    net = Net(lambda m, x: (y := m.a(x), m.b(y)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    result = verified((net, (torch.randn(1, 8),)), plan(npu2=["b"]))
    assert [boundary.kind for boundary in result.boundaries] == ["float"]


class WithoutShortcuts(Executor):
    def submit(self, job):
        plain = replace(job, shortcuts=False) if isinstance(job, Lower) else job
        return shared_workers().submit(plain)


@compiled
def test_upstreams_plain_path_gives_the_same_program(tmp_path, monkeypatch):
    made, found = cnn(), []
    data, chosen = samples(made[1], 3), plan(npu2=["b"])
    for name, executor in (("fast", None), ("plain", WithoutShortcuts())):
        monkeypatch.setenv("HETQ_CACHE_DIR", str(tmp_path / name))
        with hetq.open(made, data, chosen, executor=executor) as project:
            result = project.verify()
        assert result.ok, result.findings
        found.append((outline(result.pte), result.accuracy.sqnr_db))
    assert found[0] == found[1]


@compiled
def test_the_emulator_is_never_timed():
    made = cnn()
    with hetq.open(made, samples(made[1]), plan(default="cpu", npu=["b"])) as project:
        spans = [span for span in project.costs().spans if span.kind == "delegate"]
    assert [(span.target, span.host is None) for span in spans] == [
        ("cpu", False),
        ("npu", True),
        ("cpu", False),
    ]
    assert spans[1].device is None


@compiled
def test_the_exported_script_builds_the_same_program_with_integer_ends(tmp_path):
    made = cnn()
    chosen = plan(cpu=["stem"], npu2=["b"]) | {"quantized_io": True}
    with hetq.open(made, samples(made[1]), chosen) as project:
        pte, script = project.verify().pte, run_script(project, tmp_path, WITH_PYDANTIC)
    assert outline(script) == outline(pte)
    data = [(torch.randint(-128, 128, (1, 3, 8, 8), dtype=torch.int8),)]
    ours, theirs = (emulated(each, tmp_path, data) for each in (pte, script))
    assert ours.dtype == torch.uint8 and torch.equal(ours, theirs)


def test_a_reproducer_lowers_and_with_the_libraries_runs(tmp_path):
    readme, _ = of_a_sound_backend({"backend": "qnn"}, tmp_path)
    assert "It lowers." in readme
    if INSTALLED:
        assert float(readme.partition("Compiled against simulated: ")[2].split()[0]) > 25


@compiled
def test_an_outside_adapter_can_drive_qualcomms_flow(outside):
    result = verified(cnn(), plan(backend="vendor"))
    assert {node.actual for node in result.nodes.values()} == {"npu"}
    assert outline(result.pte)[0] == ["QnnBackend"] and result.accuracy.sqnr_db > 20


@compiled
def test_mkldnn_is_left_as_it_was():
    backend = registry.adapter(Target(backend="qnn")).create()
    backend.quantizer()
    with backend.context():
        backend.partitioner()
    assert torch.backends.mkldnn.enabled


@compiled
def test_the_users_sdk_comes_first(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/x86_64-linux-clang").symlink_to(libraries.find().folder)
    info = listed(QNN_SDK_ROOT=str(tmp_path))
    assert info["compiles"] and f"QNN_SDK_ROOT, {tmp_path}" in info["note"]


def test_an_sdk_without_the_libraries_is_named(tmp_path):
    info = listed(QNN_SDK_ROOT=str(tmp_path))
    assert info["quantizes"] and not (info["compiles"] or info["runs"] or info["deployable"])
    assert "correct QNN_SDK_ROOT" in info["note"] and str(tmp_path) in info["note"]


@pytest.mark.parametrize(("scheme", "low", "high"), [("int8", 40, 55), ("fp16", 55, 90)])
def test_without_the_libraries_it_is_simulated(outside, scheme, low, high):
    result = verified(cnn(), plan(scheme, backend="simulated"))
    assert {node.actual for node in result.nodes.values()} == {"npu"} and not result.deployable
    assert result.accuracy.measured_on == "simulated" and low < result.accuracy.sqnr_db < high


@pytest.fixture
def models(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return __import__("models")


def measured(module, pte, folder, data):
    with torch.no_grad():
        wanted = [module(*sample) for sample in data]
    return sqnr(torch.cat([getattr(w, "logits", w) for w in wanted]), emulated(pte, folder, data))


@compiled
@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "scheme", "modules", "least_db"),
    [
        ("resnet18", "int8", ["layer2", "layer3"], 30),
        # Two blocks of twelve, as the emulator is slow.
        ("vit", "a16w8", ["*.layer*.4", "*.layer*.5"], 18),
    ],
)
def test_a_real_model_over_hexagon_and_xnnpack(models, name, scheme, modules, least_db, tmp_path):
    (module, example), data = getattr(models, name)(), models.samples(name, 8)
    result = verified((module, example), plan(scheme, default="cpu", npu=modules), data)
    assert set(outline(result.pte)[0]) == {"QnnBackend", "XnnpackBackend"}
    left = {n: v.reason for n, v in result.nodes.items() if v.requested == "npu" != v.actual}
    assert all("layer_norm" in name and "must stay in float" in left[name] for name in left)
    found = measured(module, result.pte, tmp_path, data[: result.accuracy.samples])
    print(f"{name}: {found:.2f} dB, and {result.accuracy.sqnr_db:.2f} dB in the report")
    assert found == pytest.approx(result.accuracy.sqnr_db, abs=0.1) and found >= least_db


@compiled
@pytest.mark.pretrained
def test_resnet_on_hexagon_alone_is_as_good_as_by_qualcomms_flow(models, tmp_path):
    (module, example), data = models.resnet18(), models.samples("resnet18", 8)
    without_hetq(STOCK, tmp_path, data)
    ptes = verified((module, example), plan(), data).pte, (tmp_path / "model.pte").read_bytes()
    assert outline(ptes[0]) == outline(ptes[1])
    ours, theirs = (measured(module, pte, tmp_path, data) for pte in ptes)
    print(f"{ours:.2f} dB in {len(ptes[0]):,} bytes, and {theirs:.2f} dB in {len(ptes[1]):,}")
    assert ours >= max(30, theirs - 0.5)
