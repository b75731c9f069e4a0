"""Costs, on the real runtime and with the real Vela."""

import json

import pytest
import torch
from executorch.runtime import Runtime
from support import Net, cnn, plan, samples, transformer
from torch import nn

import hetq
from hetq.backends import registry

SPEED = {"gmacs_per_s": 2, "gb_per_s": 1000, "call_us": 7}


def opened(made, chosen):
    module, example = made
    return hetq.open(torch.export.export(module, example), samples(example), chosen)


def with_speed(chosen, target, speed=SPEED):
    targets = chosen["targets"]
    return chosen | {"targets": targets | {target: targets[target] | {"speed": speed}}}


def etdump_of(pte, example, file, runs=3):
    program = Runtime.get().load_program(pte, enable_etdump=True)
    for _ in range(runs):
        program.load_method("forward").execute(example)
    program.write_etdump_result_to_file(str(file), str(file.with_suffix(".bin")))
    return file


def test_all_that_runs_here_is_measured_and_the_device_is_unknown():
    with opened(transformer(), plan("cpu", float=["b"])) as project:
        costs, result = project.costs(), project.lower()
        by_node = costs.by_node(project.graph, "host")
    assert costs.host.complete and costs.host.sources == ("measured on this host",)
    delegates = [span for span in costs.spans if span.kind == "delegate"]
    assert [span.target for span in delegates] == [each.target for each in result.delegates]
    assert all(span.host.seconds > 0 for span in delegates)
    assert "layer_norm" in {n for s in costs.spans if s.kind == "portable" for n in s.nodes}
    assert str(costs.device) == "unknown" and "device.cpu" in costs.notes[0]
    named = sum(span.host.seconds for span in costs.spans if span.nodes)
    assert sum(by_node.values()) == pytest.approx(named)


def test_velas_figures_are_kept_for_each_delegate_and_never_added_to_the_hosts():
    with opened(cnn(), plan("cpu", u85=["stem"], u55=["b", "c"])) as project:
        costs = project.costs()
    small, large = (span for span in costs.spans if span.estimate)
    assert 0 < small.estimate.cycles < large.estimate.cycles
    assert all(s.estimate.sram_bytes > 0 and s.estimate.flash_bytes > 0 for s in (small, large))
    assert small.host is None and small.device.source == "estimated by Vela at 1000 MHz"
    assert costs.device.seconds == small.estimate.seconds + large.estimate.seconds
    assert not costs.device.complete and not costs.host.complete
    assert costs.host.sources == ("measured on this host",)
    assert len(costs.notes) == 2 and "device.transfers" in costs.notes[1]
    assert json.loads(json.dumps(costs.to_dict()))["total"]["device"]["complete"] is False


def test_the_plans_figures_give_the_arithmetic_that_the_docs_state():
    layers = {name: nn.Linear(64, 64, bias=False) for name in "ab"}
    made = Net(lambda m, x: m.b(m.a(x)), **layers), (torch.randn(8, 64),)
    device = {"cpu": {"gmacs_per_s": 1}, "transfers": {"gb_per_s": 0.5, "call_us": 3}}
    chosen = with_speed(plan("float", tosa=["a"]), "tosa") | {"device": device}
    with opened(made, chosen) as project:
        costs = project.costs()
    npu, cpu = (span.device for span in costs.spans if span.kind == "delegate")
    assert npu.seconds == pytest.approx(7e-6 + 8 * 64 * 64 / 2e9)
    assert cpu.seconds == pytest.approx(8 * 64 * 64 / 1e9)
    [transfer] = (span for span in costs.boundaries["linear"] if span.kind == "transfer")
    assert transfer.device.seconds == pytest.approx(3e-6 + 8 * 64 / 0.5e9)
    assert costs.device.complete and not costs.notes
    assert costs.device.sources == ("estimated from the plan's figures",)


def test_a_cpu_that_is_a_multiple_of_this_host_is_an_estimate():
    with opened(cnn(), plan() | {"device": {"cpu_times_host": 8}}) as project:
        costs = project.costs()
    assert costs.device.seconds == pytest.approx(8 * costs.host.seconds)
    assert costs.device.sources == ("estimated as 8 times this host",)


def test_a_backends_own_cost_model_is_used_unless_the_plan_has_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_from_files", {})
    (file := tmp_path / "metered.py").write_text(
        "from hetq.backends.arm import Tosa\n"
        "class Metered(Tosa):\n"
        "    name, title = 'metered', 'Metered'\n"
        "    def cost(self, ops): return sum(op.macs for op in ops if op.op == 'linear') / 1e6\n"
    )
    registry.register_file(file)
    chosen = {"targets": {"npu": {"backend": "metered"}}, "default": "npu"}
    with opened((nn.Linear(10, 10, bias=False).eval(), (torch.randn(1, 10),)), chosen) as project:
        own, given = project.costs().device, project.costs(with_speed(chosen, "npu")).device
    assert own.sources == ("estimated by Metered",)
    assert given.sources == ("estimated from the plan's figures",)


def test_an_etdump_gives_each_step_the_ticks_that_executorchs_own_reader_finds(tmp_path):
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    made = transformer()
    with opened(made, plan("cpu", float=["b"])) as project:
        file = etdump_of(project.verify().pte, made[1], tmp_path / "run.etdump", runs=1)
        costs, slower = project.costs(etdump=file), project.costs(etdump=file, etdump_mhz=100)
        other = etdump_of(
            project.try_plan(plan(plain=["b"])).pte, made[1], tmp_path / "other.etdump"
        )
        with pytest.raises(hetq.InputError, match="not of this plan's program"):
            project.costs(etdump=other)
        for junk in (b"", b"hello", file.read_bytes()[:200]):
            with pytest.raises(hetq.InputError, match=r"not an ETDump|no timed inference"):
                project.costs(etdump=junk)
    events = [
        e.profile_event
        for e in deserialize_from_etdump_flatcc(file.read_bytes()).run_data[-1].events
    ]

    def ticks(name):
        return [e.end_time - e.start_time for e in events if e and e.name == name]

    delegates = [span.device.seconds * 1e9 for span in costs.spans if span.kind == "delegate"]
    assert delegates == pytest.approx(ticks("DELEGATE_CALL"))
    assert costs.device.seconds * 1e9 == pytest.approx(sum(delegates + ticks("OPERATOR_CALL")))
    assert costs.device.complete and costs.device.sources == ("measured on the device",)
    assert slower.device.seconds == pytest.approx(10 * costs.device.seconds)


def test_control_flow_and_state_and_dynamic_shapes_are_timed():
    def forward(m, x):
        m.total.add_(x.mean())
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.linear(x) + m.total,))

    module = Net(forward, linear=nn.Linear(4, 4), total=torch.zeros(()))
    shapes = (({0: torch.export.Dim("batch", max=8)},),)
    program = torch.export.export(module, (torch.randn(2, 4),), dynamic_shapes=shapes)
    with hetq.open(program, [(torch.randn(n, 4),) for n in (3, 2, 5)], plan()) as project:
        costs = project.costs()
    [branching] = (span for span in costs.spans if "cond" in span.nodes)
    assert costs.host.complete and branching.host.seconds > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": {"cpu": {"gmacs": 1}}}, "Did you mean 'gmacs_per_s'"),
        ({"device": {"transfers": {"gb_per_s": 0}}}, "greater than 0"),
        ({"device": {"cpu": SPEED, "cpu_times_host": 2}}, "not both"),
        ({"device": {"transfer": {}}}, "Did you mean 'transfers'"),
    ],
)
def test_bad_figures_are_refused(change, message):
    with pytest.raises(hetq.InputError, match=message):
        hetq.plan.load_plan(plan() | change)


def test_a_cond_is_estimated_by_its_heavier_branch():
    layers = {"a": nn.Linear(32, 32, bias=False), "b": nn.Linear(32, 32, bias=False)}
    module = Net(lambda m, x: torch.cond(x.sum() > 0, m.a, lambda y: m.b(m.a(y)), (x,)), **layers)
    chosen = plan("plain") | {"device": {"cpu": {"gmacs_per_s": 1}}}
    with opened((module, (torch.randn(4, 32),)), chosen) as project:
        assert project.costs().device.seconds == pytest.approx(2 * 4 * 32 * 32 / 1e9)


def test_fallbacks_are_ranked_by_their_time():
    net = Net(lambda m, x: m.layer(x.erf()[:2].tan().tan()), layer=nn.Linear(64, 4))
    slow = {"device": {"cpu": {"gmacs_per_s": 1, "gb_per_s": 1}}}
    with hetq.open((net, (torch.randn(100, 64),)), plan=plan("float") | slow) as project:
        found = project.costs().fallbacks
    assert [(each.op, len(each.nodes)) for each in found] == [("erf", 1), ("tan", 2)]
    # Each reads and writes its floats once, at a byte in a nanosecond.
    assert [each.time.seconds for each in found] == pytest.approx([51200e-9, 2 * 1024e-9])
