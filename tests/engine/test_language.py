"""`llm:` models, judged by transformers and by ExecuTorch's own runner."""

import json
from concurrent.futures import Executor
from dataclasses import replace

import pytest
import torch
import transformers
from executorch.runtime import Runtime
from support import kinds
from tiny_llms import TEXT, save_llm, save_tokenizer
from typer.testing import CliRunner

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  # isort: skip

import hetq
from hetq.analysis.verify.text import Score
from hetq.cli.commands import app
from hetq.compile.job import Lower
from hetq.errors import InputError
from hetq.inputs.data.load import load_data
from hetq.inputs.models.load import load_model
from hetq.jobs.pool import shared_workers

TARGETS = {
    "int4": {
        "backend": "xnnpack",
        "quantization": "int4-grouped",
        "options": {"rounding": "nearest"},
    },
    "int8": {"backend": "xnnpack", "quantization": "int8-dynamic"},
    "float": {"backend": "xnnpack", "quantization": "none"},
    "npu": {"backend": "qnn", "quantization": "a16w8"},
}
slow = pytest.mark.extras


def plan(default, *rules, **more):
    return {"targets": TARGETS, "default": default, "rules": rules, **more}


def logits_by_steps(pte, tokens, prompt):
    """After the prompt and after each later token, by the loop that the manual gives."""
    program = Runtime.get().load_program(pte)

    def call(method, some, at):
        return program.load_method(method).execute([torch.tensor([some]), torch.tensor([at])])[0]

    if "forward" in program.method_names:
        step, rows = "forward", [call("forward", tokens[:prompt], 0)]
    else:
        [chunk] = program.load_method("get_max_seq_len").execute([])
        for at in range(0, prompt - 1, chunk):
            call("prefill", (tokens[at:prompt] + [0] * chunk)[:chunk], at)
        step, rows, prompt = "decode", [], prompt - 1
    return torch.cat(rows + [call(step, [tokens[at]], at) for at in range(prompt, len(tokens))])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, *save_llm(folder), load_model(f"llm:{folder},context=48")


@slow
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("qwen2", {}),
        ("qwen3", {}),
        ("gemma", {}),
        ("gemma3_text", {"sliding_window": 6, "layer_types": ["sliding_attention"]}),
        ("gpt2", {}),
    ],
)
def test_each_family_gives_the_logits_of_transformers_through_its_cache(tmp_path, family, more):
    model, tokenizer = save_llm(tmp_path, family, **more)
    tokens = tokenizer(TEXT)["input_ids"][:30]
    with hetq.open(f"llm:{tmp_path}", [TEXT], plan("float")) as project:
        result = project.verify()
    assert result.accuracy.kl < 1e-6
    wanted = model(torch.tensor([tokens])).logits[0, 11:]
    torch.testing.assert_close(logits_by_steps(result.pte, tokens, 12), wanted, atol=1e-3, rtol=0)


def test_the_figures_are_those_of_the_program_and_the_stock_runner_drives_it(llama, tmp_path):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    folder, model, tokenizer, loaded = llama
    tokens = tokenizer(unseen := TEXT[5:45])["input_ids"]
    with hetq.open(loaded, [TEXT], plan("int4"), eval_data=[unseen]) as project:
        result = project.build(tmp_path / "model.pte")
        said = project.generate("A river", 6)
        assert not any(node.fell_back for node in result.nodes.values() if node.fused)
        project.edit(plan("int4", require={"max_kl": result.accuracy.kl / 2}))
        assert "require.max_kl" in project.verify().obstacle.message
        with pytest.raises(InputError, match="context"):
            project.generate(TEXT)

    exact = model(torch.tensor([tokens[:-1]])).logits[0, 19:].log_softmax(1)
    own = logits_by_steps(result.pte, tokens[:-1], 20).log_softmax(1)
    accuracy = result.to_dict()["accuracy"]
    assert accuracy["kl"] == pytest.approx(float((exact.exp() * (exact - own)).sum(1).mean()), 1e-3)
    surprise = torch.nn.functional.nll_loss(own, torch.tensor(tokens[20:]))
    assert accuracy["perplexity"] == pytest.approx(float(surprise.exp()), 1e-3)
    assert (accuracy["tokens"], accuracy["held_out"]) == (20, True)
    assert "llama::custom_sdpa.out" in result.needs.operators
    assert "host" in result.needs.devices

    prompt = torch.tensor([tokenizer("A river")["input_ids"]])
    greedy = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    assert said.float_text == tokenizer.decode(greedy)
    runner = TextLLMRunner(str(tmp_path / "model.pte"), str(folder / "tokenizer.json"))
    counts = []
    config = GenerationConfig(echo=False, max_new_tokens=6, temperature=0.0)
    runner.generate("A river", config, None, lambda stats: counts.append(stats.num_prompt_tokens))
    assert counts == [7]


def test_a_rule_for_one_method_parts_them_and_they_share_their_cache(llama):
    _, model, tokenizer, loaded = llama
    tokens = tokenizer(TEXT)["input_ids"][:40]
    with hetq.open(loaded, [TEXT], plan("float")) as project:
        alike = project.graph
        project.place_selection("int8", alike.modules["model.layers.0.mlp"], "decode")
        rule = {"target": "int8", "methods": ["decode"], "modules": ["model.layers.0.mlp"]}
        assert project.plan.to_dict()["rules"] == [rule]
        result = project.verify()
        on_int8 = [name for name, node in result.nodes.items() if node.actual == "int8"]
        assert {project.graph.nodes[name].method for name in on_int8} == {"decode"}
        project.place("int8", modules="model.layers.0.mlp")
        assert (project.graph, len(project.plan.rules)) == (alike, 1)
        with pytest.raises(InputError, match=r"no method 'prefil'.*prefill"):
            project.place("int8", methods="prefil")
    wanted = model(torch.tensor([tokens])).logits[0, 22:]
    got = logits_by_steps(result.pte, tokens, 23)
    assert (got - wanted).norm() < 0.05 * wanted.norm()
    # Without the prompt in its cache, it would be far off.
    assert (model(torch.tensor([tokens[22:]])).logits[0] - wanted).norm() > 0.3 * wanted.norm()


@slow
def test_prefill_runs_on_hexagon_beside_decode_on_the_cpu(llama):
    rule = {"target": "npu", "methods": ["prefill"], "modules": ["model.layers.*.mlp"]}
    with hetq.open(llama[-1], [TEXT], plan("int8", rule)) as project:
        result = project.verify()
    assert result.ok and result.accuracy.kl < 0.05
    assert "npu" in {delegate.target for delegate in result.delegates}


@slow
def test_repeated_layers_give_the_bytes_of_layers_that_are_each_lowered(tmp_path, monkeypatch):
    class Counting(Executor):
        def __init__(self, **changes):
            self.changes, self.repeated = changes, 0

        def submit(self, job):
            if isinstance(job, Lower):
                self.repeated += job.repeated and len(job.region.units) > 1
                job = replace(job, **self.changes)
            return shared_workers().submit(job)

    save_llm(tmp_path, layers=5)
    programs = []
    for number, executor in enumerate([Counting(), Counting(repeated=False)]):
        monkeypatch.setenv("HETQ_CACHE_DIR", str(tmp_path / f"cache{number}"))
        with hetq.open(f"llm:{tmp_path}", [TEXT], plan("int4"), executor=executor) as project:
            result = project.verify()
        assert executor.repeated == 4
        programs.append((result.pte, result.nodes, result.delegates))
    assert programs[0][0] and programs[0] == programs[1]


@slow
def test_a_program_that_gives_the_wrong_tokens_misses_the_default_floor(tmp_path):
    class Misreading(Executor):
        """Scores the program on other tokens than the float model read."""

        def submit(self, job):
            if isinstance(job, Score):
                job = replace(job, windows=[(n, tokens[::-1]) for n, tokens in job.windows])
            return shared_workers().submit(job)

    save_llm(tmp_path, initializer_range=0.5)
    with hetq.open(f"llm:{tmp_path}", [TEXT], plan("float"), executor=Misreading()) as project:
        result = project.verify()
    assert result.pte is None and "low-accuracy" in kinds(result)


def test_text_files_as_people_save_them(llama, tmp_path):
    def tokens(name, content):
        (tmp_path / name).write_bytes(content)
        return [sample[0].tolist() for sample in load_data(tmp_path / name, llama[-1]).samples]

    clean = tokens("a.txt", "né one\ntwo".encode())
    assert tokens("b.TXT", "\ufeffné one\r\ntwo\r\n".encode()) == clean
    assert tokens("c.jsonl", b'\xef\xbb\xbf{"text": "n\\u00e9 one\\ntwo"}\r\n\r\n') == clean
    for name, content, cause in [
        ("d.txt", "né".encode("utf-16"), "not UTF-8"),
        ("e.txt", "né".encode("cp1252"), "not UTF-8"),
        ("f.jsonl", b'{"text": "one"}\n{"txt": "two"}', 'line 2 needs a "text"'),
        ("g.jsonl", b'{"text": "one",}', "line 1 is not JSON"),
        ("h.txt", b" \n", "no samples"),
    ]:
        with pytest.raises(InputError, match=cause):
            tokens(name, content)


def test_an_encoder_takes_a_line_at_a_time_with_labels(tmp_path):
    tokenizer = save_tokenizer(tmp_path)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "max_position_embeddings": 8}
    config = transformers.DistilBertConfig(vocab_size=len(tokenizer), **sizes)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path)
    lines = [{"text": "good", "label": 1}, {"text": "far too long", "label": 0}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    data = load_data(tmp_path / "data.jsonl", load_model(f"hf:{tmp_path}"))
    assert [int(mask.sum()) for _, mask in data.samples] == [4, 8]
    assert data.samples[0][0][0, :4].tolist() == tokenizer("good")["input_ids"]
    assert [int(label) for label in data.labels] == [1, 0]
    with pytest.raises(InputError, match="no causal language model"):
        load_model(f"llm:{tmp_path}")


def test_what_cannot_be_opened_is_refused_with_its_cause(llama, tmp_path):
    with pytest.raises(InputError, match="from 16 to 64 tokens"):
        hetq.open(f"llm:{llama[0]}", context=65)
    with pytest.raises(InputError, match="Only an llm: model"):
        hetq.open("demo:digits", context=64)
    save_llm(tmp_path, "gemma2")
    with pytest.raises(InputError, match="caps its attention's scores"):
        hetq.open(f"llm:{tmp_path}")


@slow
def test_the_command_shows_both_texts(llama, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(plan("float")))
    words = ["generate", f"llm:{llama[0]}", "A river", "--context", "48", "--tokens", "5", "--json"]
    ran = CliRunner().invoke(app, [*words, "--plan", str(tmp_path / "plan.json")])
    said = json.loads(ran.stdout)
    assert said["text"] == said["float_text"] != "" and said["parts_at"] is None
