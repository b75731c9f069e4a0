"""Every figure for firmware, against the `.pte`, Vela's own tables and a C compiler."""

import csv
import json
import struct
import subprocess

import numpy as np
import pytest
import torch
import yaml
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime
from support import TARGETS, Net, kinds, norm, on_runtime, samples, sqnr
from torch import nn
from typer.testing import CliRunner

import hetq
from hetq.analysis.fitting import plan_for
from hetq.cli.commands import app


def ds_cnn():
    """The keyword spotter of MLPerf Tiny: 49 frames of 10 MFCCs to 12 words."""

    def layer(inputs, kernel, **how):
        return [nn.Conv2d(inputs, 64, kernel, **how), norm(64), nn.ReLU()]

    layers = layer(1, (10, 4), stride=2, padding=(5, 1))
    for _ in range(4):
        layers += [*layer(64, 3, padding=1, groups=64), *layer(64, 1)]
    head = nn.AvgPool2d((25, 5)), nn.Flatten(), nn.Linear(64, 12)
    net = nn.Sequential()
    net.add_module("body", nn.Sequential(*layers))
    net.add_module("head", nn.Sequential(*head))
    return net.eval(), (torch.randn(1, 1, 49, 10),)


def on_npu(device, modules=("*",), **options):
    plan = plan_for(device).to_dict()
    plan["targets"]["npu"]["options"] |= options
    return plan | {"rules": [{"target": "npu", "modules": list(modules)}]}


def compiled(header, folder, **expressions):
    """The value that gcc gives each expression."""
    prints = "".join(f'printf("%.17g\\n", (double)({each}));\n' for each in expressions.values())
    source = f'#include "{header}"\n#include <stdio.h>\nint main(void) {{\n{prints}return 0;\n}}\n'
    (folder / "main.c").write_text(source)
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run(["gcc", *strict, "main.c", "-o", "main"], cwd=folder, check=True)
    printed = subprocess.check_output([folder / "main"], text=True)
    return dict(zip(expressions, map(float, printed.split()), strict=True))


def vela_again(project, folder):
    """Vela's command line, on the delegate's TOSA and with the flags that the `.pte` records."""
    from ethosu.vela import vela
    from executorch.backends.arm.ethosu.backend import EthosUBackend

    [method] = deserialize_pte_binary(project.verify().pte).program.execution_plan
    [delegate] = method.delegates
    flags = next(s.value for s in delegate.compile_specs if s.key == "compile_flags").decode()
    parts = project._shown[1].partition.parts
    contents = project._now.workload.engine.stored.with_added(p.lowered.contents.unpack() for p in parts)
    [code] = (contents[c.key] for *_, c in project._shown[1].calls if not c.kernels)
    assert code.backend_id == delegate.id == EthosUBackend.__name__
    (folder / "npu.tosa").write_bytes(code.runnable)
    vela.main([*flags.split(), f"--output-dir={folder}", str(folder / "npu.tosa")])
    with next(folder.glob("npu_summary_*.csv")).open() as file:
        [row] = csv.DictReader(file)
    used = {
        key.removesuffix("_memory_used"): round(1024 * float(value))
        for key, value in row.items()
        if key.endswith("_memory_used")
    }
    return used, np.load(folder / "npu_vela.npz")


def block(pte, name):
    start = pte.index(name.ljust(16, b"\0"))
    return pte[start + 32 :][: struct.unpack_from("<I", pte, start + 16)[0]]


@pytest.mark.extras
def test_a_keyword_spotter_on_corstone_300(tmp_path, monkeypatch):
    from executorch.codegen.tools.gen_oplist import gen_oplist
    from torchgen.selective_build.selector import SelectiveBuilder

    module, example = ds_cnn()
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(module, example), "kws.pt2")
    np.savez("data.npz", np.stack([sample[0].numpy() for sample in samples(example, 4)]))
    plan = on_npu("corstone-300", ["body"])
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"quantized_io": True}))
    line = "export firmware kws.pt2 --plan plan.json --data data.npz -o out"
    done = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert done.exit_code == 0 and "It can run on corstone-300." in done.output
    with hetq.open("kws.pt2", "data.npz", "plan.json") as project:
        used, tables = vela_again(project, tmp_path)
        needs, floats = project.verify().to_dict()["needs"], project.try_plan(plan)
    out = tmp_path / "out"
    pte = (out / "model.pte").read_bytes()
    assert json.loads((out / "needs.json").read_text()) == needs

    sizes = "PTE", "ARENA", "SCRATCH", "CACHE", "WEIGHTS", "CODE", "SRAM", "DRAM", "FLASH", "RAM"
    c = compiled(out / "model.h", tmp_path, **{n.lower(): f"MODEL_{n}_BYTES" for n in sizes})
    program = deserialize_pte_binary(pte).program
    [method], meta = program.execution_plan, Runtime.get().load_program(pte).metadata("forward")
    assert c["arena"] == needs["arena_bytes"] == sum(method.non_const_buffer_sizes) > 0
    assert c["scratch"] == used["sram"] == tables["scratch_size"]
    assert c["scratch"] == struct.unpack("<I", block(pte, b"scratch_size"))[0]
    assert tables["weight_data"].tobytes() == block(pte, b"weight_data")
    # The head is on the Cortex-M: int8 weights, and an int32 sum for each of the 12 words.
    constants = sum(len(each.storage) for each in program.constant_buffer)
    assert c["weights"] == used["off_chip_flash"] + 64 * 12 + 4 * 12
    assert c["weights"] == tables["weight_data"].nbytes + constants
    assert c["flash"] == c["pte"] == c["weights"] + c["code"] == len(pte)
    assert c["ram"] == c["sram"] == needs["ram_bytes"] == c["arena"] + c["scratch"]
    assert c["cache"] == c["dram"] == 0

    # With floats at its ends, the program has the grids as the arguments of its first and last op.
    [other] = deserialize_pte_binary(floats.pte).program.execution_plan
    calls = [each.instr_args for each in other.chains[0].instructions]
    names = [other.operators[call.op_index].name for call in (calls[0], calls[-1])]
    assert names == ["cortex_m::quantize_per_tensor", "cortex_m::dequantize_per_tensor"]
    assert "quantized" not in floats.needs.kernels
    ends = (
        ("INPUT", meta.input_tensor_meta(0), calls[0]),
        ("OUTPUT", meta.output_tensor_meta(0), calls[-1]),
    )
    for side, tensor, call in ends:
        keys = "SCALE", "ZERO_POINT", "QMIN", "QMAX", "BYTES", "RANK"
        asked = {key: f"MODEL_{side}_0_{key}" for key in keys}
        asked |= {
            f"d{n}": f"((int[])MODEL_{side}_0_SHAPE)[{n}]" for n in range(len(tensor.sizes()))
        }
        asked["item"] = f"sizeof(MODEL_{side}_0_TYPE)"
        grid = [next(iter(vars(other.values[index].val).values())) for index in call.args[1:5]]
        wanted = [*grid, tensor.nbytes(), len(tensor.sizes()), *tensor.sizes(), 1]
        got = compiled(out / "model.h", tmp_path, **asked).values()
        assert list(got) == pytest.approx(wanted, rel=1e-7)

    gen_oplist(tmp_path / "theirs.yaml", model_file_path=str(out / "model.pte"))
    theirs = yaml.safe_load((tmp_path / "theirs.yaml").read_text())["operators"]
    ours = SelectiveBuilder.from_yaml_path(str(out / "selected_operators.yaml"))
    assert sorted(ours.operators) == sorted(theirs) == needs["operators"] != []
    assert f'_OPERATORS "{",".join(sorted(theirs))}"' in (out / "model.cmake").read_text()
    assert needs["backends"] == [delegate.id for delegate in method.delegates] == ["EthosUBackend"]
    assert "cortex_m::quantized_linear.out" in needs["kernels"]["cortex_m"]


@pytest.mark.extras
@pytest.mark.parametrize("mode", ["Sram_Only", "Dedicated_Sram_384KB"])
def test_the_limits_count_all_that_each_memory_mode_holds(mode, tmp_path):
    made = (
        nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 3)),
        (torch.randn(1, 8, 16, 16),),
    )
    plan = on_npu("corstone-320", memory_mode=mode)
    with hetq.open((made[0].eval(), made[1]), samples(made[1], 2), plan) as project:
        used, tables = vela_again(project, tmp_path)
        pte = project.verify().pte
        arena = sum(deserialize_pte_binary(pte).program.execution_plan[0].non_const_buffer_sizes)
        sram = used["sram"] + (arena + len(pte) if mode == "Sram_Only" else 0)
        ram = arena + len(pte) + int(tables["scratch_size"] + tables["scratch_fast_size"])
        ram -= int(tables["scratch_fast_size"]) if mode == "Sram_Only" else 0

        def errors(spare):
            require = {"max_sram_bytes": sram + spare, "max_ram_bytes": ram + spare}
            return set(kinds(project.try_plan(plan | {"require": require})))

        assert errors(0) == set() and errors(-1) == {"too-much-sram", "too-much-ram"}


class Streaming(nn.Module):
    """A GRU that takes one frame a call."""

    def __init__(self):
        super().__init__()
        self.gates, self.new = nn.Linear(16, 16), nn.Linear(16, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, x, h):
        keep, reset = self.gates(torch.cat([x, h], 1)).sigmoid().chunk(2, 1)
        new = self.new(torch.cat([x, reset * h], 1)).tanh()
        h = new + keep * (h - new)
        return self.head(h), h


def test_state_that_is_fed_back_shares_one_grid(tmp_path):
    net = Net(
        lambda m, x, h: (m.c(h := (m.a(x) + m.b(h)).relu()), h),
        a=nn.Linear(4, 8),
        b=nn.Linear(8, 8),
        c=nn.Linear(8, 3),
    )
    frames, state, data = torch.randn(24, 1, 4), torch.zeros(1, 8), []
    for frame in frames:
        data.append((frame, state))
        state = net(frame, state)[1].detach()
    # One start from a state that the model never gives sets the two grids apart.
    data.append((frames[0], torch.full((1, 8), -0.02)))
    plan = {"targets": {"cpu": TARGETS["cpu"]}, "default": "cpu", "quantized_io": True}
    with hetq.open((net, data[0]), data, plan) as project:
        apart = project.verify()
        project.edit(kinds(apart)["state-grids"].fixes[0].plan)
        shared, files = project.verify(), project.export("firmware", '3 "odd" */ name')
        with pytest.raises(hetq.InputError, match="another shape"):
            project.edit(plan | {"feedback": {shared.needs.inputs[1].name: 0}})
    assert apart.needs.inputs[1].qparams != apart.needs.outputs[1].qparams
    assert shared.ok and "state-grids" not in kinds(shared)
    (tmp_path / "model.h").write_bytes(files['3 "odd" */ name.h'])
    keys = [
        f"{port}_{key}"
        for port in ("INPUT_0", "INPUT_1", "OUTPUT_1")
        for key in ("SCALE", "ZERO_POINT")
    ]
    asked = {key: f"MODEL_3_ODD_NAME_{key}" for key in (*keys, "INPUT_1_FED_BY_OUTPUT")}
    x_scale, x_zero, scale, zero, *rest = compiled("model.h", tmp_path, **asked).values()
    assert rest == [scale, zero, 1]

    run, held = on_runtime(shared.pte), torch.full((1, 8), int(zero), dtype=torch.int8)
    for frame in frames:
        held = run((frame / x_scale + x_zero).round().clamp(-128, 127).to(torch.int8), held)[
            1
        ].clone()
    assert sqnr(state, (held.float() - zero) * scale) > 25


@pytest.mark.extras
def test_a_streaming_gru_on_an_npu_gives_its_state_on_the_grid_that_it_takes():
    gru, state, data = Streaming().eval(), torch.zeros(1, 8), []
    for frame in torch.randn(12, 1, 8):
        data.append((frame, state))
        state = gru(frame, state)[1].detach()
    plan = on_npu("corstone-300") | {"quantized_io": True}
    with hetq.open((gru, data[0]), data, plan) as project:
        apart, shared = project.verify(), project.try_plan(plan | {"feedback": {"h": 1}})
    assert (
        "state-grids" in kinds(apart) and apart.quantized_io["h"] != apart.quantized_io["output_1"]
    )
    assert shared.ok and shared.quantized_io["h"] == shared.quantized_io["output_1"]
    assert shared.accuracy.sqnr_db > apart.accuracy.sqnr_db - 3
