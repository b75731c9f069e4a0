"""ExecuTorch's own `export_llm` on a Llama checkpoint: `llm_stock.py NAME FOLDER`.

It writes FOLDER/stock.pte, and in FOLDER/stock.seconds the time that `export_llm` took.
Converting the checkpoint to its format is not counted.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers

CONTEXT = 512
_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attention_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def convert(name: str, folder: Path) -> dict:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config, weights = model.config, {}
    for key, weight in model.state_dict().items():
        if "q_proj" in key or "k_proj" in key:  # whose rotary pairs are neighbours there
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        for old, new in _NAMES.items():
            key = key.replace(old, new)
        weights[key] = weight
    torch.save(weights, folder / "weights.pth")
    parameters = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "n_layers": config.num_hidden_layers,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
    }
    (folder / "params.json").write_text(json.dumps(parameters))
    return {"get_bos_id": config.bos_token_id, "get_eos_ids": [config.eos_token_id]}


def export(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    metadata = convert(name, folder)
    settings = {
        "base": {
            "model_class": "smollm2",
            "checkpoint": str(folder / "weights.pth"),
            "params": str(folder / "params.json"),
            "metadata": json.dumps(metadata),
        },
        "model": {"use_kv_cache": True, "use_sdpa_with_kv_cache": True},
        "export": {
            "max_seq_length": CONTEXT,
            "max_context_length": CONTEXT,
            "output_name": str(folder / "stock.pte"),
        },
        "quantization": {"qmode": "8da4w", "group_size": 32, "embedding_quantize": "8,0"},
        "backend": {"xnnpack": {"enabled": True, "extended_ops": True}},
    }
    (config := folder / "config.yaml").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "executorch.extension.llm.export.export_llm", "--config"]
    start, before = time.perf_counter(), os.times()
    with (folder / "stock.log").open("w") as log:
        subprocess.run([*command, str(config)], check=True, cwd=folder, stdout=log, stderr=log)
    (folder / "weights.pth").unlink()
    # It works on one core, so on a busy machine its CPU time is the fairer to it.
    seconds = min(time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4]))
    (folder / "stock.seconds").write_text(f"{seconds:.1f}")


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]).resolve())
