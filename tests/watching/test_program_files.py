"""A `.pte` and an ETRecord, against ExecuTorch's and Arm's own readers."""

import json
import os
import pickle
import random
import subprocess
import sys
import zipfile
from collections import Counter
from contextlib import suppress

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch import nn
from torch.export import export
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from watched_scripts import HETQ, run

import hetq

X = (torch.linspace(-1, 1, 16).reshape(2, 8),)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 6), nn.Linear(4, 5)

    def forward(self, x):
        summed = self.first(x).cumsum(1)
        return self.second(summed.view(3, 4).trunc())


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    prepared = prepare_pt2e(export(Net(), X).module(), quantizer)
    prepared(*X)
    programs = {"forward": export(convert_pt2e(prepared), X), "other": export(nn.Sigmoid(), X)}
    emitted = to_edge_transform_and_lower(
        programs,
        partitioner={"forward": [XnnpackPartitioner()]},
        constant_methods={"get_size": 7},
        generate_etrecord=True,
    ).to_executorch()
    (folder / "m.pte").write_bytes(emitted.buffer)
    emitted.get_etrecord().save(str(folder / "m.etrecord"))
    loaded = Runtime.get().load_program(emitted.buffer, enable_etdump=True)
    loaded.load_method("forward").execute(X)
    loaded.write_etdump_result_to_file(str(folder / "m.etdump"), str(folder / "m.bin"))
    return folder, emitted, programs["forward"]


def test_a_program_has_what_executorch_emitted(made):
    folder, emitted, quantized = made
    seen = hetq.inspect(folder / "m.pte")
    plans = {plan.name: plan for plan in emitted.executorch_program.execution_plan}
    assert [method.name for method in seen.methods] == ["forward", "other"]
    assert seen.constants == {"get_size": 7}
    assert seen.needs.backends == ("XnnpackBackend",)
    operators = {f"{op.name}.{op.overload}" for plan in plans.values() for op in plan.operators}
    assert set(seen.needs.operators) == operators
    assert seen.result.needs.arena_bytes == plans["forward"].non_const_buffer_sizes[1]
    assert seen.result.pte_bytes == len(emitted.buffer)
    assert [(p.dtype, p.shape) for p in seen.needs.outputs] == [("float32", (3, 5))]

    # The wires run through both delegates' ops, and through the view that has no instruction.
    edge, chain = seen.view("edge"), []
    node = edge.nodes["output_0"]
    while node.inputs:
        chain.insert(0, node := edge.nodes[node.inputs[0]])
    ops = [node.op for node in chain if node.kind == "op" and "reshape" not in node.op]
    assert ops == [
        "xnn.fully_connected",
        "aten.cumsum.out",
        "aten.trunc.out",
        "xnn.fully_connected",
    ]
    scales = [n.args[1] for n in quantized.graph.nodes if n.name.startswith("quantize_per_tensor")]
    own = [node.qparams.scales[0] for node in chain if node.op == "xnn.fully_connected"]
    assert own == pytest.approx([scales[1], scales[-1]])
    assert sum(node.macs for node in edge.ops) == 2 * 8 * 6 + 3 * 4 * 5
    left = {seen.graph.nodes[f.nodes[0]].op for f in seen.findings if f.kind == "on-portable"}
    assert left == {"aten.cumsum.out", "aten.trunc.out"}


@pytest.mark.parametrize("name", ["m.pte", "m.etrecord"])
def test_an_etdump_gives_each_call_its_ticks(made, name):
    folder = made[0]
    seen = hetq.inspect(folder / name).choose("forward")
    dump = deserialize_from_etdump_flatcc((folder / "m.etdump").read_bytes())
    events = [each.profile_event for each in dump.run_data[-1].events if each.profile_event]
    calls = [e for e in events if e.name in ("DELEGATE_CALL", "OPERATOR_CALL")]
    spans = seen.costs(folder / "m.etdump", etdump_mhz=100).spans
    assert [span.device.seconds * 1e8 for span in spans] == pytest.approx(
        [call.end_time - call.start_time for call in calls]
    )
    assert [span.kind == "delegate" for span in spans] == [c.name[0] == "D" for c in calls]
    with pytest.raises(hetq.InputError, match="not of the method other"):
        seen.choose("other").costs(folder / "m.etdump")


def test_an_etrecord_has_source_lines_and_none_of_its_pickles_is_loaded(made, tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with (
        zipfile.ZipFile(made[0] / "m.etrecord") as old,
        zipfile.ZipFile(tmp_path / "etrecord.bin", "w") as new,
    ):
        for name in old.namelist():
            pickled = name.endswith(("_state_dict", "_constants", "_inputs"))
            new.writestr(name, pickle.dumps(Marks()) if pickled else old.read(name))
    done = subprocess.run(
        [HETQ, "inspect", new.filename, "--json"], capture_output=True, check=True
    )
    nodes = {node["op"]: node for node in json.loads(done.stdout)["nodes"]}
    assert nodes["aten.linear.default"]["actual"] == "xnnpack"
    assert nodes["aten.cumsum.default"]["actual"] == "portable"
    summing = Net.forward.__code__.co_firstlineno + 1
    assert nodes["aten.cumsum.default"]["source"] == f"test_program_files.py:{summing}"
    assert not (tmp_path / "ran").exists()


def test_reading_imports_no_torch(made):
    code = "import hetq.seen.run, sys; [*map(hetq.inspect, sys.argv[1:])]; print(*sys.modules)"
    files = [made[0] / "m.pte", made[0] / "m.etrecord"]
    assert (
        "torch"
        not in subprocess.check_output([sys.executable, "-c", code, *files], text=True).split()
    )


def test_a_cut_foreign_or_oversized_file_is_refused(made, tmp_path):
    whole, record = ((made[0] / name).read_bytes() for name in ("m.pte", "m.etrecord"))
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as other:
        other.writestr("readme", "hello")
    cases = [
        *((whole[:size], "cut short") for size in (20, 200, len(whole) // 2, len(whole) - 1)),
        (record[:-100], "cut short"),
        (b"", "empty"),
        (b"hello, world", "neither an ExecuTorch program"),
        (whole[:6] + b"99" + whole[8:], "version"),
        ((tmp_path / "other.zip").read_bytes(), "not an ETRecord"),
    ]
    for content, words in cases:
        (file := tmp_path / "bad.pte").write_bytes(content)
        with pytest.raises(hetq.InputError, match=words):
            hetq.inspect(file)
    file.write_bytes(whole)
    os.truncate(file, 17 << 30)
    with pytest.raises(hetq.InputError, match="the limit is"):
        hetq.inspect(file)
    file.unlink()


def test_a_damaged_program_is_read_or_refused_but_nothing_else(made, tmp_path):
    whole, chance, read = (made[0] / "m.pte").read_bytes(), random.Random(0), 0
    for number in range(120):
        content = bytearray(whole)
        content[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        (file := tmp_path / f"{number}.pte").write_bytes(content)
        with suppress(hetq.InputError):
            json.dumps(hetq.inspect(file).to_dict())
            read += 1
    assert 0 < read < 120


@pytest.mark.extras
def test_a_tosa_delegate_opens_to_the_ops_that_arms_reader_finds(tmp_path):
    from executorch.exir._serialize._program import deserialize_pte_binary
    from tosa.Op import Op
    from tosa.TosaGraph import TosaGraph

    program = deserialize_pte_binary(run("mixed.py", tmp_path)).program
    names = {number: name.lower() for name, number in vars(Op).items() if isinstance(number, int)}
    wanted = Counter()
    for own in (each for each in program.execution_plan[0].delegates if each.id == "TOSABackend"):
        graph = TosaGraph.GetRootAs(program.backend_delegate_data[own.processed.index].data)
        block = graph.Regions(0).Blocks(0)
        wanted.update(names[block.Operators(n).Op()] for n in range(block.OperatorsLength()))
    ops = hetq.inspect(tmp_path / "model.pte").graph.ops
    found = Counter(node.op.removeprefix("tosa.") for node in ops if node.op.startswith("tosa."))
    assert found == Counter({op: n for op, n in wanted.items() if not op.startswith("const")})
    assert found["conv2d"] == 3
