"""Judging a language model as language: its next tokens on text, beside the float model's.

The program takes in the first half of each window as a prompt, and then the rest token by token,
so both of its ways of running and its cache are tried. The float model takes the window at once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from hetq.analysis.verify.runs import OnProgram, failed
from hetq.analysis.verify.tally import Scored, Tally, Text, compared
from hetq.calibrate.roles import Role
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Step
from hetq.ir.stored import StoredModel
from hetq.jobs.blobs import Blob, Parcel
from hetq.jobs.job import Job
from hetq.run.loop import OnDisk
from hetq.run.speaking import Speaker

MOST_WINDOWS = 4


def tokens_of(text: Text, slow: bool) -> list[list[int]]:
    """Those of each window that is scored. A slow runner gets one short one."""
    windows = [text.samples[n][0][0].tolist() for n in range(min(MOST_WINDOWS, text.samples.count))]  # type: ignore[index,union-attr]
    return [windows[0][:128]] if slow else windows


@dataclass(frozen=True)
class FloatLogits(Job):
    """The float model's logits after each token of a window's second half, but the last."""

    cached = True
    stored: StoredModel
    tokens: Sequence[int]

    def __call__(self) -> Parcel:
        model, first = self.stored.model, _prompt(self.tokens) - 1

        class AllRows(Interpreter):
            def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                picks = model.language and step.name == model.language.last
                return args[0][:, first:] if picks else super().call(step, args, kwargs)

        inputs = torch.tensor([self.tokens[:-1]]), torch.tensor([0])
        return Parcel.of(AllRows(self.stored.contents()).run(model.program, inputs))


@dataclass(frozen=True)
class Score(OnProgram):
    """Some windows, by number, on the program in `pte` or else in segments."""

    windows: Sequence[tuple[int, Sequence[int]]]
    to_the_end: bool
    """Whether also to make the longest call at the end of the context, to see that it runs."""
    logits: Sequence[Blob] = field(repr=False)
    pte: OnDisk | None

    def __call__(self) -> Tally:
        try:
            speaker = Speaker(self.linked, self.pte)
            tallies = [
                self._scored(speaker, *one, wanted)
                for one, wanted in zip(self.windows, self.logits, strict=True)
            ]
            if self.to_the_end:
                language, tokens = speaker.language, list(self.windows[0][1])
                most = language.chunk if speaker.apart else language.longest
                speaker.feed((tokens * most)[:most], language.context - most)
        except Exception as error:
            return failed(error)
        return Tally.sum(tallies)

    @staticmethod
    def _scored(speaker: Speaker, number: int, tokens: Sequence[int], logits: Blob) -> Tally:
        def rows() -> Iterator[torch.Tensor]:
            yield speaker.feed(tokens[:prompt], 0)
            for position in range(prompt, len(tokens) - 1):
                yield speaker.feed(tokens[position : position + 1], position)

        prompt = _prompt(tokens)
        return scored(number, logits.mapped(0), torch.stack(list(rows())), tokens[prompt:])


def scored(number: int, wanted: torch.Tensor, got: torch.Tensor, following: Sequence[int]) -> Tally:
    """From the logits before each of these tokens, in float and as built."""
    exact, own = wanted.log_softmax(1), got.log_softmax(1)
    truth = torch.tensor(following)[:, None]
    sums = (exact.exp() * (exact - own)), -own.gather(1, truth), -exact.gather(1, truth)
    text = Scored(len(truth), *(float(each.sum(dtype=torch.float64)) for each in sums))
    call = compared(number, [Role("scores", -1)], [wanted], [got]).calls[number]
    return Tally({number: replace(call, text=text)})


def _prompt(tokens: Sequence[int]) -> int:
    return max(1, len(tokens) // 2)
