"""Language models with random weights, small enough to build in seconds."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEXT = "A river ran past the mill, and the miller's daughter counted every sack of wheat. " * 3
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
}


def save_tokenizer(folder):
    """One token for each byte, and one for the end."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    raw = Tokenizer(models.BPE({c: n for n, c in enumerate(["<end>", *alphabet])}, []))
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=raw, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_llm(folder, family="llama", layers=1, **more):
    """Gives the model and its tokenizer, as transformers itself runs them."""
    tokenizer = save_tokenizer(folder)
    sizes = dict(_SIZES)
    if family == "gpt2":
        del sizes["intermediate_size"], sizes["num_key_value_heads"], sizes["head_dim"]
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), num_hidden_layers=layers, **(sizes | ends | more)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False), tokenizer
