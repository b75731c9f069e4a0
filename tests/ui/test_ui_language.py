"""A language model in the app."""

import pytest
from playwright.sync_api import expect
from tiny_llms import TEXT, save_llm

pytestmark = pytest.mark.extras


def test_an_mlp_goes_to_8_bits_in_every_repeat_and_size_kl_and_text_change(shared_app, tmp_path):
    app, page = shared_app, shared_app.page
    save_llm(tmp_path, layers=2)
    (tmp_path / "text.txt").write_text(TEXT)
    app.press("Escape")
    app.go("Explorer")
    app.opened(lambda: app.open(model=f"llm:{tmp_path}", data=tmp_path / "text.txt"))
    app.go("Accuracy")

    def shown():
        app.verified()
        expect(page.locator("#prompt [data-text=built]")).to_be_visible(timeout=120_000)
        kl, size, *_ = page.locator("#accuracy .stats b").all_inner_texts()
        texts = (
            page.locator(f"#prompt [data-text={n}] p").inner_text() for n in ("float", "built")
        )
        return float(kl), float(size.split()[0]), *texts

    page.get_by_label("Prompt").fill("<b>A river")
    app.button("Continue").click()
    before = shown()
    assert before[2].startswith("<b>A river")

    app.send(do="search", value="module:model.layers.0.mlp")
    app.send(do="select_found")
    app.send(do="search", value="")
    app.press("r")
    app.drag(next(id for id in sorted(app.marked()) if "mlp" in id or "linear" in id), "cpu_8bit")
    mlps = ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert app.plan()["rules"] == [{"target": "cpu_8bit", "modules": mlps}]
    after = shown()
    assert after[0] < before[0] and after[1] > before[1]
    assert after[2] == before[2] and after[3] != before[3]

    # In one method alone, a drop parts the two.
    page.get_by_label("Method").select_option("decode")
    app.settle()
    app.send(do="select_all")
    app.send(do="place", target="cpu_8bit")
    assert app.plan()["rules"][-1]["methods"] == ["decode"]
    assert shown()[1] > after[1]
    page.get_by_label("Method").select_option("")
    app.settle()
    app.send(do="depth", depth="none")
    assert {"prefill#1", "decode#1"} <= set(app.boxes())
    assert app.take_problems() == []
