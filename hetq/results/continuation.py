"""What a language model says after a prompt, in float and as built."""

from dataclasses import dataclass
from itertools import takewhile


@dataclass(frozen=True, slots=True)
class Continuation:
    """Both always take the likeliest token."""

    prompt: str
    float_text: str
    text: str
    parts_at: int | None
    """How many tokens the two share before they part. None if they never do."""
    source: str
    """What ran the program, such as "measured on the ExecuTorch runtime"."""

    @property
    def shared(self) -> str:
        """The text before they part."""
        pairs = zip(self.float_text, self.text, strict=False)
        return "".join(own for own, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    @property
    def verdict(self) -> str:
        if self.parts_at is None:
            return "The two texts are the same."
        return f"The texts part at token {self.parts_at + 1}."
