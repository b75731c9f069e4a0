"""Every figure that the app shows is that of the program which it gives."""

import json
import random
import re
import struct

import numpy as np
import pytest
from executorch.exir._serialize._program import deserialize_pte_binary
from playwright.sync_api import expect
from tiny import PLAN
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph
from ui_driver import PATIENCE_MS

READ_INSPECTOR = """(dock) => {
  const text = (within, what) => [...within.querySelectorAll(what)].map((e) => e.textContent);
  const operands = (side) => [...dock.querySelectorAll(`[data-${side}]`)].map((each) => {
    const grid = each.querySelector(".qparams");
    return [each.dataset[side], grid && parseFloat(grid.title)];
  });
  return {
    inputs: Object.fromEntries(operands("inputs")),
    outputs: operands("outputs").map(([, scale]) => scale),
    crossings: [...dock.querySelectorAll(".crossing")].map((each) =>
      [each.dataset.tensor, ...text(each, ".chip, .qparams, b").map((t) => t.trim())]),
    rescales: text(dock, ".rescales .qparams"),
  };
}"""


class Shipped:
    """The numbers in a `.pte`, read without hetq."""

    def __init__(self, pte):
        program = deserialize_pte_binary(pte).program
        self.rescales, self._xnnpack = [], b""
        for delegate in (plan := program.execution_plan[0]).delegates:
            data = bytes(program.backend_delegate_data[delegate.processed.index].data)
            if delegate.id == "XnnpackBackend":
                self._xnnpack += data
            else:
                self.rescales += self._rescales(TosaGraph.GetRootAs(data).Regions(0).Blocks(0))
        self._arguments = {getattr(value.val, "double_val", None) for value in plan.values}

    @staticmethod
    def _rescales(block):
        tensors = {block.Tensors(n).Name(): block.Tensors(n) for n in range(block.TensorsLength())}
        for op in map(block.Operators, range(block.OperatorsLength())):
            if op.Op() == Op.RESCALE:
                multiplier, shift = (tensors[op.Inputs(n)].DataAsNumpy() for n in (1, 2))
                yield int(multiplier[:4].view(np.int32)[0]), int(shift[0])

    def has_scale(self, scale):
        return struct.pack("<f", scale) in self._xnnpack or scale in self._arguments


def grid(q, digits):
    return (
        f"{q['dtype']} · s {q['scales'][0]:.{digits}g} · z {q['zero_points'][0]}" if q else "float"
    )


def pill(boundary):
    if boundary["kind"] != "float":
        return {"direct": "int", "requantize": "dq→q"}[boundary["kind"]]
    sides = bool(boundary["from_qparams"]), bool(boundary["to_qparams"])
    return {(True, False): "dq", (False, True): "q"}.get(sides, "float")


def check_inspector(seen, report, shipped):
    """`seen` is what the inspector showed of each op."""
    rescales = []
    for node in report["nodes"]:
        name, shown = node["name"], seen[node["name"]]
        assert shown["outputs"] == [node["qparams"] and node["qparams"]["scales"][0]], name
        for tensor, source, given, destination, taken, kind in shown["crossings"]:
            assert (tensor, source, given, destination, taken, kind) in [
                (
                    b["tensor"],
                    b["from"],
                    grid(b["from_qparams"], 4),
                    b["to"],
                    grid(b["to_qparams"], 4),
                    b["kind"],
                )
                for b in report["boundaries"]
            ]
            if scale := shown["inputs"].get(tensor):
                assert (destination, f"s {scale:.4g} " in taken) == (node["actual"], True), name
            elif tensor in shown["inputs"]:
                assert destination == node["actual"], name
        own = [
            tuple(map(int, re.findall(r"(?:multiplier|shift) (\d+)", r))) for r in shown["rescales"]
        ]
        listed = (r for d in report["delegates"] for r in d["rescales"] if r["node"] == name)
        assert own == [(r["multipliers"][0], r["shifts"][0]) for r in listed], name
        rescales += own
        if node["actual"] == "cpu" and not name.startswith("batch_norm"):
            scales = [s for n, s in shown["inputs"].items() if n in seen] + shown["outputs"]
            assert all(map(shipped.has_scale, filter(None, scales))), name
        elif node["actual"] == "npu" and name.startswith("conv2d"):
            # TOSA holds no scales, only their ratios.
            activation, weight, _ = shown["inputs"].values()
            made = shown["outputs"][0] or seen[name.replace("conv2d", "relu")]["outputs"][0]
            ratios = [multiplier / 2**shift for multiplier, shift in own]
            assert pytest.approx(activation * weight / made, rel=1e-4) in ratios, name
    assert sorted(rescales) == sorted(shipped.rescales)
    crossed = {crossing[0] for shown in seen.values() for crossing in shown["crossings"]}
    assert crossed == {boundary["tensor"] for boundary in report["boundaries"]}


def check_lowered_view(boxes, report):
    grids = {grid(node["qparams"], 3) for node in report["nodes"]}
    assert {box["badge"] for box in boxes if "badge" in box} <= grids
    ends = {
        grid(b[side], 3) for b in report["boundaries"] for side in ("from_qparams", "to_qparams")
    }
    drawn = [box for box in boxes if box["kind"] == "boundary"]
    assert ends - {"float"} <= {box["subtitle"] for box in drawn}


def check_wires(frames, report):
    """A dq that feeds a q is a conversion, and a direct hand-off has none."""
    titles = {box["id"]: box["title"] for frame in frames for box in frame["boxes"]}
    wires = (wire for frame in frames for wire in frame["wires"])
    pairs = sum((titles.get(w["tensor"]), titles.get(w.get("to"))) == ("dq", "q") for w in wires)
    converted = [
        b
        for b in report["boundaries"]
        if b["kind"] != "direct" and b["from_qparams"] and b["to_qparams"]
    ]
    assert bool(pairs) == bool(converted)


def check_everything(app):
    """All is read before anything is downloaded."""
    app.verified()
    app.press("Escape", "e")
    pills = {
        p for paint in app.table("paint").values() for p in paint.get("boundaries", {}).items()
    }
    seen, views = {}, []
    for name in (id for id, box in app.boxes().items() if box["kind"] == "op"):
        app.click(name)
        seen[name] = app.dock.evaluate(READ_INSPECTOR)
    for stage in ("Quantized", "Edge"):
        app.show(stage, pane=1)
        views.append(list(app.table("frames", 1).values()))
    notes = [paint.get("note") or "" for paint in app.table("paint", 1).values()]
    app.press("s")

    report, shipped = app.fetch("report.json").json(), Shipped(app.fetch("pte").body())
    assert pills == {(boundary["tensor"], pill(boundary)) for boundary in report["boundaries"]}
    check_inspector(seen, report, shipped)
    for frames in views:
        check_lowered_view([box for frame in frames for box in frame["boxes"]], report)
        check_wires(frames, report)
    counted = sum(int(note.split()[0]) for note in notes if "rescale" in note)
    assert counted == len(shipped.rescales)
    return report


@pytest.mark.parametrize("edits", [2, pytest.param(12, marks=pytest.mark.extras)])
def test_the_views_the_inspector_the_report_and_the_program_agree(tiny, edits):
    chance = random.Random(edits)
    parts = ["first#1", "second#1", "add", "add_1", "conv2d", "conv2d_1"]
    kinds = {boundary["kind"] for boundary in check_everything(tiny)["boundaries"]}
    for _ in range(edits):
        tiny.press("Escape", "e")
        tiny.click(chance.choice(parts))
        tiny.press(chance.choice("1123"))
        tiny.send(
            do="default_handoff", mode=chance.choice(["auto", "direct", "requantize", "float"])
        )
        kinds |= {boundary["kind"] for boundary in check_everything(tiny)["boundaries"]}
    assert {"direct", "float"} <= kinds


def test_no_scale_is_shown_before_linking(tiny):
    tiny.verified()
    tiny.click("conv2d_1")
    tiny.page.evaluate(
        """() => new MutationObserver(() => {
            const waiting = document.querySelector("aside").textContent.includes("Scales appear");
            (window.seen ??= []).push([waiting, !!document.querySelector("aside .qparams")]);
        }).observe(document.querySelector("aside"), { childList: true, subtree: true })"""
    )
    tiny.send(do="default_handoff", mode="requantize")
    tiny.verified()
    assert {tuple(pair) for pair in tiny.page.evaluate("seen")} == {(True, False), (False, True)}


def test_a_plan_that_misses_its_floor_fails_in_the_header_and_in_the_report(tiny):
    tiny.use_plan(PLAN | {"require": {"min_sqnr_db": 99}})
    assert tiny.fetch("report.json").json()["ok"] is False
    expect(tiny.page.locator(".status")).to_contain_text("Failed", timeout=PATIENCE_MS)
    assert tiny.page.locator(".status .i-check").count() == 0
    assert tiny.canvas().get_attribute("data-hetq-verified") == "false"


def test_a_clicked_node_follows_its_target_and_a_refused_direct_hand_off_says_why(tiny):
    tiny.show("Quantized")
    tiny.click(max(tiny.titled("add")))
    expect(tiny.dock.locator("[data-outputs]")).to_contain_text("int8")
    wide = json.loads(json.dumps(PLAN)) | {"handoff": "direct"}
    wide["targets"]["npu"]["quantization"] = "a16w8"
    tiny.use_plan(wide)
    tiny.verified()
    expect(tiny.dock.locator("[data-outputs]")).to_contain_text("int16")
    expect(tiny.dock).to_contain_text(
        "cannot be direct, because npu takes int16, and is given int8"
    )
    expect(tiny.dock.locator(".crossing .chip").last).to_have_text("portable")


@pytest.mark.parametrize("stage", ["Quantized", "Edge"])
def test_a_selection_is_of_the_users_ops_in_every_view(tiny, stage):
    tiny.show(stage, pane=1)
    tiny.click("batch_norm_1")
    (lit,) = tiny.marked(pane=1)
    assert tiny.boxes(1)[lit]["title"].startswith("conv")
    tiny.press("s")
    tiny.show(stage)
    search = tiny.page.get_by_label("Search")
    for word, expected in (("quantize", "q"), ("Block", "add")):
        search.fill(word)
        tiny.settle()
        assert set(tiny.titled(expected)) <= tiny.marked("found") != set()
    search.blur()

    before = tiny.plan()
    tiny.drag(tiny.titled("q")[0], "float")
    assert tiny.plan() == before
    tiny.drag("second#1", "float")
    assert tiny.plan()["rules"] == [{"target": "float", "modules": ["second"]}]


def test_accuracy_counts_a_convolution_and_its_norm_once(tiny):
    tiny.go("Accuracy")
    worst = tiny.dock.locator("section", has_text="add the most error").locator(".ytick")
    expect(worst.first).to_be_visible(timeout=PATIENCE_MS)
    names = [label.split()[-1] for label in worst.all_text_contents()]
    assert "conv2d" in names and "batch_norm" not in names


def test_a_fix_is_offered_only_if_it_helps_and_none_leads_back(tiny):
    """cpu has no layer norm, so moving that island there would put it on portable kernels."""
    tiny.use_plan(PLAN | {"rules": [{"target": "npu", "nodes": ["layer_norm", "batch_norm"]}]})
    tiny.go("Debug")
    plans = [tiny.plan()]
    while tiny.verified() and (fix := tiny.dock.locator(".fix")).count():
        fix.first.click()
        tiny.settle()
        assert tiny.plan() not in plans
        plans.append(tiny.plan())
    expect(tiny.dock).to_contain_text("tiny region (layer_norm")
    assert (len(plans), tiny.runs_on("layer_norm"), tiny.runs_on("batch_norm")) == (2, "npu", "cpu")
