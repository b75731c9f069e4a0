"""Driving a language model, float or compiled. This runs in a worker."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from hetq.ir.interpret import Interpreter
from hetq.ir.stored import Calls, StoredModel
from hetq.jobs.job import Job
from hetq.jobs.worker import checkpoint
from hetq.link.program import Linked
from hetq.run.loop import OnDisk, Run, on_runtime
from hetq.run.segments import Segmented


class Speaker:
    """Runs the float model, or a linked program: whole from `pte`, or else delegate by delegate."""

    def __init__(self, program: StoredModel | Linked, pte: OnDisk | None = None) -> None:
        model = (program.stored if isinstance(program, Linked) else program).model
        assert model.language
        self.language, self.apart = model.language, bool(model.methods)
        self._run: Run
        if isinstance(program, StoredModel):
            self._run = Calls(model, model.program, Interpreter(program.contents()))
        elif pte:
            for adapter in set(program.adapters.values()):
                adapter.create().load_emulator()
            self._run = on_runtime(model, pte)
        else:
            segmented = Segmented(program.contents(), program.adapters, False, native_fp16=True)
            segmented.checking = False
            self._run = Calls(model, program.program, segmented)

    def feed(self, tokens: Sequence[int], start: int) -> torch.Tensor:
        """The logits for the token after these."""
        for call in self.language.calls(tokens, start, self.apart):
            checkpoint()
            outputs = self._run(call)
        return outputs[-1][0]


@dataclass(frozen=True)
class Continue(Job):
    """Gives the likeliest token, again and again."""

    cached = True
    program: StoredModel | Linked
    prompt: Sequence[int]
    most: int
    ends: Collection[int]
    pte: OnDisk | None = None

    def __call__(self) -> list[int]:
        speaker, new, position, made = Speaker(self.program, self.pte), self.prompt, 0, list[int]()
        while len(made) < self.most and position + len(new) <= speaker.language.context:
            if (token := int(speaker.feed(new, position).argmax())) in self.ends:
                break
            made.append(token)
            new, position = [token], position + len(new)
        return made
