"""Models with several methods, over shared weights and state."""

import random
import shutil
import subprocess

import pytest
import torch
from executorch.runtime import Runtime
from support import TARGETS, Net, sqnr
from torch import nn

import hetq
from hetq.errors import InputError
from hetq.plan.rules import requested_targets


def plan(default, **methods):
    rules = [{"target": target, "methods": [name]} for name, target in methods.items()]
    return {"targets": TARGETS, "default": default, "rules": rules}


def notebook():
    """`write` adds to a buffer that `read` only reads, through the same layer."""
    torch.manual_seed(0)
    parts = {"layer": nn.Linear(64, 64), "held": torch.ones(1, 64)}
    write = Net(lambda self, x: self.held.add_(self.layer(x).mean(0, True)).tanh(), **parts)
    read = Net(lambda self, x: (self.layer(x * self.held), x.sum(1)), **parts)
    rows = {0: torch.export.Dim("rows", min=1, max=6)}
    return {
        "write": (write, (torch.randn(3, 64),), {"inputs": (rows,)}),
        "read": (read, (torch.randn(2, 64),), {"inputs": ({0: torch.export.Dim("n", max=9)},)}),
        "get_width": 64,
    }


def calls():
    return [(name, (torch.randn(2, 64),)) for name in ("read", "write", "read", "write", "read")]


def test_one_pte_holds_each_method_and_they_share_state(tmp_path):
    methods, trace = notebook(), calls()
    torch.save(trace, tmp_path / "trace.pt")
    with hetq.open(methods, tmp_path / "trace.pt", plan("float", read="dynamic")) as project:
        result = project.verify()
        assert project.methods == ("write", "read")
        assert project.view("edge").methods.keys() == {"write", "read"}
        assert project.node_errors()["read_linear"].added_db > 30
        assert project.costs().host.seconds > 0
        with pytest.raises(InputError, match="not available for a model with methods"):
            project.export("script")
    assert {n: result.nodes[f"{n}_linear"].actual for n in project.methods} == {
        "write": "float",
        "read": "dynamic",
    }
    assert len(result.accuracy.outputs) == 3 and result.accuracy.sqnr_db > 30
    assert any("read_inputs_0 [9, 64]" in each.name for each in result.accuracy.extremes)

    program = Runtime.get().load_program(result.pte)
    loaded = {name: program.load_method(name) for name in methods}
    assert loaded["get_width"].execute([]) == [64]
    for name, inputs in trace:
        with torch.no_grad():
            wanted = methods[name][0](*inputs)
        assert sqnr(wanted[0], loaded[name].execute(inputs)[0].view_as(wanted[0])) > 30


def test_weights_go_in_a_ptd_by_choice(tmp_path):
    net = Net(lambda self, x: self.norm(self.up(x)), up=nn.Linear(256, 256), norm=nn.LayerNorm(256))
    inputs = (torch.randn(2, 256),)
    with hetq.open((net, inputs), [inputs], plan("float") | {"external_weights": True}) as project:
        result = project.build(pte := tmp_path / "model.pte")
    sizes = pte.stat().st_size, (ptd := tmp_path / "model.ptd").stat().st_size
    assert sizes[0] < 10_000 < 256 * 256 * 4 < sizes[1] and result.pte_bytes == sum(sizes)
    program = Runtime.get().load_program(pte, data_path=ptd)
    assert sqnr(net(*inputs), program.load_method("forward").execute(inputs)[0]) > 80


def test_bad_methods_and_traces_are_refused():
    methods, (first, *rest) = notebook(), calls()
    for data, cause in [
        ([first], "never calls write"),
        ([("raed", first[1]), *rest], "no method 'raed'.*read"),
        ([first[1], *rest], "call 0 names no method"),
        ([*rest, ("read", (torch.randn(2, 5),))], r"call 4, of read: .*\[2, 5\]"),
    ]:
        with pytest.raises(InputError, match=cause):
            hetq.open(methods, data)
    with pytest.raises(InputError, match="cannot name a method"):
        hetq.open({"a b": methods["read"]})


def test_any_selection_becomes_rules_that_place_just_that(tmp_path):
    from tiny_llms import save_llm

    save_llm(tmp_path)
    chance = random.Random(0)
    with hetq.open(f"llm:{tmp_path}") as project:
        whole = project.graph.whole
        expected = requested_targets(project.plan, whole)
        for _ in range(40):
            graph, target = project.graph, chance.choice(list(project.plan.targets))
            method = chance.choice([None, *project.methods])
            chosen = set(graph.modules[chance.choice(list(graph.modules))])
            chosen = chosen if chance.random() < 0.5 else set(chance.sample(sorted(chosen), 1))
            project.place_selection(target, chosen, method)
            both = chosen | {whole.twins[name] for name in chosen if name in whole.twins}
            both |= {whole.nodes[name].twin or name for name in chosen}
            placed = both & whole.methods[method] if method else chosen if graph is whole else both
            expected |= dict.fromkeys(placed, target)
            assert requested_targets(project.plan, whole) == expected


@pytest.mark.pretrained
@pytest.mark.skipif(not shutil.which("flite"), reason="needs flite, to speak")
def test_whisper_transcribes_with_its_halves_on_different_targets(tmp_path):
    import transformers
    from scipy.io import wavfile

    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    opening = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )

    def hear(words):
        subprocess.run(
            ["flite", "-voice", "slt", "-t", words, "-o", tmp_path / "a.wav"], check=True
        )
        rate, sound = wavfile.read(tmp_path / "a.wav")
        return processor(sound / 2**15, sampling_rate=rate, return_tensors="pt").input_features

    def encode(self, features):
        sound = self.encoder(features).last_hidden_state
        self.heard.copy_(sound)
        return sound

    def decode(self, tokens):
        hidden = self.decoder(tokens, encoder_hidden_states=self.heard, use_cache=False)
        return self.head(hidden.last_hidden_state[:, -1])

    def transcript(call, features):
        call("encoder", features)
        tokens = list(opening)
        while tokens[-1] != processor.tokenizer.eos_token_id and len(tokens) < 32:
            tokens.append(int(call("decoder", torch.tensor([tokens])).argmax()))
        return processor.decode(tokens, skip_special_tokens=True)

    heard, trace = torch.zeros(1, 1500, 384), []
    halves = {
        "encoder": Net(encode, encoder=whisper.model.encoder, heard=heard),
        "decoder": Net(decode, decoder=whisper.model.decoder, head=whisper.proj_out, heard=heard),
    }

    @torch.no_grad()
    def in_float(method, value):
        trace.append((method, (value,)))
        return halves[method](value)

    transcript(in_float, hear("Please call me tomorrow."))
    length = {"inputs": ({1: torch.export.Dim("length", max=32)},)}
    methods = {
        "encoder": (halves["encoder"], trace[0][1]),
        "decoder": (halves["decoder"], trace[1][1], length),
    }
    with hetq.open(methods, trace, plan("float", encoder="dynamic")) as project:
        result = project.verify()
    assert result.ok, result.obstacle
    program = Runtime.get().load_program(result.pte)
    loaded = {name: program.load_method(name) for name in methods}
    speech = hear("The weather is very nice today, so we will walk to the station.")
    built = transcript(lambda method, value: loaded[method].execute([value])[0], speech)
    assert built == transcript(in_float, speech)
    assert "walk to the station" in built
