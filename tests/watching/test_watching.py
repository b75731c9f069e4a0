"""Real scripts are watched: each keeps its bytes, and gets the right op, line and cause."""

import json
import math
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime
from torch import nn
from torch.export import export
from watched_scripts import HETQ, SCRIPTS, line, of_kind, run, watched

import hetq
from hetq.backends.qnn import libraries

X = (torch.ones(2, 4),)


class Net(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.layer, self.then = nn.Linear(4, 4), then

    def forward(self, x):
        return self.then(self.layer(x))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    seen, written = watched("plain.py", tmp_path_factory.mktemp("plain"))
    return seen, written, sys.modules["nets"]


def test_xnnpacks_flow_is_recorded_stage_by_stage_with_its_reasons(plain):
    seen, written, _ = plain
    assert [stage.name for stage in seen.stages] == [
        *("export", "prepare_pt2e", "convert_pt2e", "export"),
        *("to_edge", "XnnpackPartitioner", "to_executorch"),
    ]
    [finding] = seen.findings
    assert (finding.kind, finding.nodes) == ("rejected", ("cumsum",))
    assert finding.source == line("nets.py", "plain-cumsum")
    assert "XNNPACK has no cumsum operator" in finding.message
    assert [each.nodes for each in seen.result.delegates] == [
        ("conv2d", "batch_norm", "relu"),
        ("linear",),
    ]
    assert seen.result.pte_bytes == len(written)


def test_the_qparams_and_the_accuracy_are_those_of_the_scripts_own_program(plain):
    seen, written, nets = plain
    torch.manual_seed(0)
    samples = [torch.randn(1, 3, 8, 8) for _ in nets.SAMPLES]
    model, program = nets.Plain().eval(), Runtime.get().load_program(written)
    count = seen.result.accuracy.samples
    got = torch.cat([program.load_method("forward").execute([x])[0] for x in samples[:count]])
    wanted = model(torch.cat(samples[:count])).detach()
    db = 10 * math.log10(wanted.square().sum() / (wanted - got).square().sum())
    assert seen.result.accuracy.sqnr_db == pytest.approx(db, abs=0.01)
    [scale] = seen.result.nodes["linear"].qparams.scales
    assert torch.allclose(got / scale, (got / scale).round(), atol=1e-3)
    assert (got / scale).abs().max() > 64
    assert len(seen.result.nodes["linear"].input_qparams["head.weight"].scales) == 5


@pytest.mark.extras
def test_a_run_goes_on_as_a_project_with_its_samples(plain, tmp_path):
    seen, written, nets = plain
    saved = torch.load(seen.save(tmp_path).data)
    assert all(torch.equal(a[0], b[0]) for a, b in zip(saved, nets.SAMPLES, strict=True))
    with pytest.raises(hetq.InputError, match="exists already"):
        seen.save(tmp_path)
    with seen.project() as project:
        assert project.plan.targets["xnnpack"].quantization == "int8"
        found, own = seen.compare(project), project.verify()
    rows = {row.name: row for row in found.measures}
    assert found.moves == ()
    assert rows[".pte bytes"][1:3] == (f"{len(written):,}", f"{len(own.pte):,}")
    assert all(re.fullmatch(r"[\d.]+ .s", t) for t in rows["Time on this host (measured)"][1:3])


def test_a_compiler_that_names_no_op_is_bisected_and_its_exception_passes_on(tmp_path):
    with pytest.raises(RuntimeError, match="internal compiler") as raised, hetq.watch() as seen:
        run("brittle.py", tmp_path)
    own = f"{Path(hetq.__file__).parent}/"
    assert [entry for entry in raised.traceback if str(entry.path).startswith(own)] == []
    [finding] = seen.findings
    assert (finding.severity, finding.nodes) == ("error", ("sigmoid",))
    assert finding.source == line("brittle.py", "brittle-sigmoid")
    assert (seen.stages[-1].name, seen.stages[-1].seconds) == ("TakesAll", None)
    assert {node.actual for node in seen.result.nodes.values()} == {"unplaced"}


def test_an_op_outside_core_aten_and_a_failed_export_are_named():
    with pytest.raises(Exception, match="Core ATen"), hetq.watch() as seen:
        to_edge(export(Net(torch.erfinv), X))
    assert [(f.kind, f.nodes) for f in seen.findings] == [("script-failed", ("erfinv",))]
    branching = Net(lambda x: x if x.sum() > 0 else -x)
    with pytest.raises(Exception, match="data-dependent"), hetq.watch() as seen:
        export(branching, X)
    assert seen.findings[0].source == f"test_watching.py:{branching.then.__code__.co_firstlineno}"


def test_each_method_and_each_lowering_is_its_own_and_the_watch_ends_with_its_block():
    code = to_edge.__closure__[0].cell_contents.__code__, export.__code__
    with hetq.watch() as seen:
        programs = {"first": export(Net(torch.sin), X), "second": export(Net(torch.trunc), X)}
        to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()]).to_executorch()
        to_edge(programs["second"]).to_executorch()
        with pytest.raises(hetq.InputError, match="after the with block"):
            seen.to_dict()
    homes = {m["name"]: [n["actual"] for n in m["nodes"]] for m in seen.to_dict()["methods"]}
    assert homes == {
        "first": ["xnnpack", "xnnpack"],
        "second": ["xnnpack", "portable"],
        "forward": ["portable", "portable"],
    }
    assert all(method.result.accuracy.sqnr_db > 100 for method in seen.seen.methods)
    assert (to_edge.__closure__[0].cell_contents.__code__, export.__code__) == code


def command(*words, cwd):
    cwd.mkdir(exist_ok=True)
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    # torch begins a warning with the time and the process.
    return done.returncode, done.stdout, re.sub(r"(?m)^W\d+ \S+ \d+ ", "", done.stderr)


@pytest.mark.extras
def test_the_command_leaves_the_output_the_files_and_the_status_as_they_are(tmp_path):
    script = str(SCRIPTS / "plain.py"), "--report", "3"
    alone = command(sys.executable, *script, cwd=tmp_path / "alone")
    report = tmp_path / "report.json"
    assert command(HETQ, "watch", "--report", report, *script, cwd=tmp_path / "watched") == alone
    assert alone[0] == 3 and "__main__ ['--report', '3']" in alone[1]
    files = [
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("alone", "watched")
    ]
    assert files[0] == files[1] and list(files[0]) == ["model.pte"]
    assert json.loads(report.read_text())["exit_status"] == 3


@pytest.mark.extras
def test_a_script_that_aborts_is_traced_to_the_op(tmp_path):
    words = HETQ, "watch", "--report", "r.json", SCRIPTS / "brittle.py", "abort"
    assert command(*words, cwd=tmp_path)[0] == -signal.SIGABRT
    [finding] = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert (finding["nodes"], finding["source"]) == (
        ["sigmoid"],
        line("brittle.py", "brittle-sigmoid"),
    )
    assert "in TakesAll" in finding["message"] and "SIGABRT" in finding["message"]


def test_a_script_that_never_reaches_torch_ends_as_it_would(tmp_path):
    (tmp_path / "early.py").write_text("import sys\nprint('torch' in sys.modules)\n1 / 0\n")
    alone = command(sys.executable, "early.py", cwd=tmp_path)
    assert command(HETQ, "watch", "--report", "r.json", "early.py", cwd=tmp_path) == alone
    [finding] = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert finding["source"] == "early.py:3" and "ZeroDivisionError" in finding["message"]
    status, _, said = command(HETQ, "watch", "--report", "early.py", "early.py", cwd=tmp_path)
    assert status == 2 and "also an input" in said


@pytest.mark.extras
def test_arms_own_flow(tmp_path):
    seen, written = watched("arm.py", tmp_path / "watched")
    assert written == run("arm.py", tmp_path / "alone")
    [rejected] = of_kind(seen, "rejected")
    assert (rejected.nodes, rejected.source) == (("trunc",), line("nets.py", "arm-lacks"))
    assert "Ethos-U has no trunc operator" in rejected.message
    assert seen.result.accuracy.measured_on == "reference" and seen.result.ok
    assert seen.result.plan.targets["ethos-u"].options["target"] == "ethos-u55-128"
    assert "corstone-300" in seen.result.needs.devices


@pytest.mark.extras
@pytest.mark.skipif(not libraries.find().folder, reason="needs hetq[qnn]")
def test_qualcomms_own_flow(tmp_path):
    libraries.load()
    with libraries.keeping_mkldnn():
        seen, written = watched("qualcomm.py", tmp_path / "watched")
        alone = run("qualcomm.py", tmp_path / "alone")
    # Qualcomm's compiler writes some bytes differently in each run, watched or not.
    plans = [deserialize_pte_binary(pte).program.execution_plan for pte in (written, alone)]
    assert plans[0] == plans[1] and len(written) == len(alone)
    sample, load = sys.modules["nets"].SAMPLES[0], Runtime.get().load_program
    programs = [load(pte) for pte in (written, alone)]
    assert torch.equal(*(each.load_method("forward").execute(sample)[0] for each in programs))
    [rejected] = of_kind(seen, "rejected")
    assert (rejected.nodes, rejected.source) == (("erf",), line("nets.py", "hexagon-lacks"))
    assert "Hexagon has no erf operator" in rejected.message
    assert seen.result.accuracy.measured_on == "reference" and not of_kind(seen, "miscompile")
    assert seen.result.plan.targets["qnn"].options["soc"] == "SM8550"


@pytest.mark.extras
def test_the_mistakes_of_a_flow_with_the_npu_first(tmp_path):
    seen, written = watched("mixed.py", tmp_path / "watched")
    assert written == run("mixed.py", tmp_path / "alone")
    [wrong] = of_kind(seen, "miscompile")
    assert (wrong.nodes, wrong.source) == (("conv2d", "relu"), line("mixed.py", "dropped-relu"))
    [shared] = of_kind(seen, "shared-observer")
    assert set(shared.nodes) == {"relu", "conv2d_1", "cat", "conv2d_3"}
    assert "TOSAQuantizer and XNNPACKQuantizer" in shared.message
    [split] = of_kind(seen, "decomposition-conflict")
    assert (split.nodes, split.source) == (("max_pool2d",), line("mixed.py", "decomposed-pool"))
    assert "keep max_pool2d whole, but TOSAPartitioner does not" in split.message
    [loose] = of_kind(seen, "dangling-qdq")
    assert loose.nodes == ("conv2d_2", "trunc") and "from tosa to portable" in loose.message
    assert not of_kind(seen, "foreign-quantizer") and not of_kind(seen, "starved-partitioner")


@pytest.mark.extras
def test_the_mistakes_of_a_flow_with_the_cpu_first(tmp_path):
    seen, _ = watched("mixed.py", tmp_path, "cpu-first")
    [foreign] = of_kind(seen, "foreign-quantizer")
    assert (foreign.nodes, foreign.source) == (("relu", "cat"), line("mixed.py", "dropped-relu"))
    assert "quantized by TOSAQuantizer, but taken by XnnpackPartitioner" in foreign.message
    [starved] = of_kind(seen, "starved-partitioner")
    assert set(starved.nodes) == seen.seen.graph.modules["npu"]
    assert "TOSAPartitioner is starved" in starved.message
    assert "an earlier partitioner took the nodes" in seen.result.nodes["conv2d"].reason
    assert not of_kind(seen, "miscompile")
