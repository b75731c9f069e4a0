"""Judges a language model's `.pte` without hetq, on the stock runner and against transformers."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from executorch.runtime import Runtime

# After the runtime, or XNNPACK runs ten times slower.
import executorch.extension.llm.custom_ops.custom_ops  # isort: skip
import executorch.kernels.quantized  # noqa: F401  # isort: skip
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner  # isort: skip

WINDOW, WINDOWS = 256, 4


def texts() -> tuple[str, str]:
    """Two texts with no paragraph in common: the prose of Python's language reference, halved."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    prose = [p for p in dict.fromkeys(paragraphs) if len(p) > 300 and not re.search(r"[|>=]", p)]
    half = len(prose) // 2
    return "\n\n".join(prose[:half:3]), "\n\n".join(prose[half::11])


class Judge:
    def __init__(self, name: str, folder: Path) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.save_pretrained(folder)
        self.tokenizer = str(folder / "tokenizer.json")
        tokens = tokenizer(texts()[1], verbose=False)["input_ids"]
        self.windows = torch.tensor(tokens[: WINDOW * WINDOWS]).view(WINDOWS, WINDOW)
        self.prompt = tokenizer.decode(self.windows[0])
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        with torch.no_grad():
            self.exact = model(self.windows).logits.log_softmax(-1)

    def quality(self, pte: Path) -> tuple[float, float]:
        """The KL from the float model and the share of equal next tokens, token by token."""
        program = Runtime.get().load_program(pte)
        forward = program.load_method("forward").execute
        rows = [
            forward([token.view(1, 1), torch.tensor([position])])[0].flatten()
            for window in self.windows
            for position, token in enumerate(window)
        ]
        own = torch.stack(rows).view_as(self.exact).log_softmax(-1)
        kl = (self.exact.exp() * (self.exact - own)).sum(-1).mean()
        return float(kl), float((own.argmax(-1) == self.exact.argmax(-1)).float().mean())

    def speeds(self, programs: dict[str, Path], rounds: int = 15) -> dict[str, tuple[float, float]]:
        """Each program's best tokens a second in prefill and in decode. They take turns."""
        runners = {name: TextLLMRunner(str(pte), self.tokenizer) for name, pte in programs.items()}
        config = GenerationConfig(echo=False, max_new_tokens=65, temperature=0.0)
        seen: dict[str, list[tuple[float, float]]] = {name: [] for name in programs}
        for _ in range(rounds + 1):
            for name, runner in runners.items():

                def note(stats, name=name):
                    prefill = stats.prompt_eval_end_ms - stats.inference_start_ms
                    decode = stats.inference_end_ms - stats.prompt_eval_end_ms
                    rates = stats.num_prompt_tokens / prefill, stats.num_generated_tokens / decode
                    seen[name].append((1000 * rates[0], 1000 * rates[1]))

                runner.reset()
                runner.generate(self.prompt, config, lambda text: None, note)
        return {name: tuple(map(max, zip(*own[1:], strict=True))) for name, own in seen.items()}
