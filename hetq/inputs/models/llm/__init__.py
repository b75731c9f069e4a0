"""`llm:NAME`: a causal language model from a Hugging Face repository or folder."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hetq.errors import InputError
from hetq.inputs.data.text import windows
from hetq.inputs.functions import reported
from hetq.inputs.models.hubs import library, short_name, tokenizer_of
from hetq.inputs.models.llm.stepping import make_stepping
from hetq.inputs.models.programs import from_program
from hetq.inputs.values import Model
from hetq.ir.language import Language

CONTEXT = 512
_LEAST_CONTEXT = 16
_TRIAL = 9
"""The tokens on which the model is traced, and compared with its original."""


def from_language_model(source: str) -> Model:
    """`source` may end in `,context=N`. Code that comes with the model is never run."""
    name, asked = re.fullmatch(r"(.*?)(?:,context=(.*))?", source, re.S).groups()  # type: ignore[union-attr]
    transformers = library("transformers", "hf")
    with reported(f"Loading llm:{name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if (
            type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
            or config.is_encoder_decoder
        ):
            raise InputError(f"llm:{name} is no causal language model. Open it as hf:{name}.")
        if getattr(config, "attn_logit_softcapping", None):
            raise InputError(
                f"llm:{name} caps its attention's scores, as Gemma 2 does, and ExecuTorch's fused "
                "attention cannot. Gemma and Gemma 3 do not."
            )
        language = Language(_context(asked, config, name))
        # A config may name an attention kernel to download, so the choice is not left to it.
        module = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
        if not (tokenizer := tokenizer_of(transformers, name)):
            raise InputError(f"llm:{name} has no tokenizer. Save one in the same folder.")
        program = _export(module.eval().requires_grad_(False), language, name)
    model = from_program(program, short_name(name), lambda: None)
    # The head is given only the last token, which the last slice before it picks.
    picks = program.graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor)
    language = replace(language, last=picks[-1].name)
    text = Path(__file__).with_name("example.txt").read_text("utf-8")
    examples = tuple(windows([text], tokenizer, language))
    return replace(
        model,
        example=examples[0],
        more_examples=examples[1:],
        language=language,
        tokenizer=tokenizer,
        constants=_constants(module, tokenizer, language),
    )


def _context(asked: str | None, config: Any, name: str) -> int:
    most = getattr(config, "max_position_embeddings", None) or 1 << 20
    if asked is None:
        return min(CONTEXT, most)
    if not (asked.isdecimal() and _LEAST_CONTEXT <= int(asked) <= most):
        raise InputError(
            f"The context of llm:{name} must be from {_LEAST_CONTEXT} to {most:,} tokens, "
            f"and not {asked}."
        )
    return int(asked)


def _export(module: Any, language: Language, name: str) -> torch.export.ExportedProgram:
    seed = torch.Generator().manual_seed(0)
    inputs = torch.randint(module.config.vocab_size, (1, _TRIAL), generator=seed), torch.tensor([0])
    expected = module(inputs[0], use_cache=False).logits[:, -1]
    unknown = InputError(
        f"llm:{name} is a {type(module).__name__}, whose attention hetq cannot give a cache. It "
        "knows those of the Llama, Qwen, Gemma and GPT-2 families."
    )
    if not make_stepping(module, language.context):
        raise unknown
    if (module(*inputs) - expected).norm() > 1e-3 * expected.norm():
        raise unknown
    length = torch.export.Dim("tokens", min=1, max=language.longest)
    return torch.export.export(module, inputs, dynamic_shapes=({1: length}, None))


def _constants(module: Any, tokenizer: Any, language: Language) -> dict[str, Any]:
    """What ExecuTorch's `TextLLMRunner` asks a program."""
    ends = module.generation_config.eos_token_id
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    constants = {
        "get_bos_id": module.config.bos_token_id,
        "get_eos_ids": sorted(ends) or None,
        "get_max_context_len": language.context,
        "get_max_seq_len": language.longest,
        "get_n_layers": module.config.num_hidden_layers,
        "get_vocab_size": module.config.vocab_size,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
    }
    return {name: value for name, value in constants.items() if value is not None}
