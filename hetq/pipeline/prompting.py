"""A prompt, continued by the float model and by one plan's program."""

from itertools import zip_longest

from hetq.errors import HetqError, InputError
from hetq.inputs.values import Model
from hetq.jobs.job import Work
from hetq.pipeline.build import Build
from hetq.results.continuation import Continuation
from hetq.run.speaking import Continue


def continued(
    now: Build, model: Model, prompt: str, most: int, chat: bool, work: Work
) -> Continuation:
    """A program that misses a floor still has something to say, so it need not pass its checks."""
    if not (language := model.language):
        raise InputError(f"{model.name} is not an llm: model, so it takes no prompt.")
    tokenizer, text = model.tokenizer, prompt
    if chat:
        if not tokenizer.chat_template:
            raise InputError(f"{model.name} has no chat template.")
        turn = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    tokens = tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
    if not prompt.strip() or most < 1:
        raise InputError("Give a prompt, and ask for at least one token.")
    if len(tokens) >= language.context:
        raise InputError(
            f"The prompt has {len(tokens):,} tokens, and the context only {language.context:,}."
        )
    verified = now.verify(now.confirm(work), work, explain=False)
    if not ((found := verified.verification) and found.accuracy and found.speaker):
        raise HetqError(f"The plan gives no program to run. {verified.result.obstacle.message}")
    asked = tokens, most, model.constants.get("get_eos_ids", ())
    linked, pte = found.speaker
    jobs = [Continue(now.workload.engine.stored, *asked), Continue(linked, *asked, pte)]
    exact, own = now.engine.jobs.run(jobs, work, "running")
    differ = (n for n, pair in enumerate(zip_longest(exact, own)) if len(set(pair)) > 1)
    texts = (tokenizer.decode(each) for each in (exact, own))
    return Continuation(prompt, next(texts), next(texts), next(differ, None), found.accuracy.source)
