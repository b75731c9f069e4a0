"""The memory that building a Llama of 1.2 billion random weights takes: `llm_scale.py FOLDER`."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

SAVE = """
import sys, torch, transformers
config = transformers.LlamaConfig(
    vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16,
    num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True,
)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.save_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer.save_pretrained(sys.argv[1])
"""
FLOAT_BYTES = 4 * 1_235_814_400
PLAN = """{"default": "cpu", "targets": {"cpu":
  {"backend": "xnnpack", "quantization": "int4-grouped", "options": {"rounding": "nearest"}}}}"""


def resident(root: psutil.Process) -> int:
    """Of the process and its workers, with each shared page counted once."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            total += process.memory_full_info().pss
    return total


def main(folder: Path) -> None:
    if not (folder / "tokenizer.json").exists():
        subprocess.run([sys.executable, "-c", SAVE, folder], check=True)
    (plan := folder / "plan.json").write_text(PLAN)
    command = ["build", f"llm:{folder}", "--plan", plan, "-o", folder.with_suffix(".pte")]
    start, peak = time.perf_counter(), 0
    build = psutil.Popen([sys.executable, "-m", "hetq", *command])
    while build.poll() is None:
        peak = max(peak, resident(build))
        time.sleep(0.5)
    seconds = time.perf_counter() - start
    print(f"{seconds:.0f} s, {peak / 1e9:.2f} GB: {peak / FLOAT_BYTES:.2f} times its float32 size")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
