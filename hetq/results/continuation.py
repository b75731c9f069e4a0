"""What a language model says after a prompt, in float and as built."""

from dataclasses import dataclass
from os.path import commonprefix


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
        return commonprefix([self.float_text, self.text])

    @property
    def verdict(self) -> str:
        if self.parts_at is None:
            return "The two texts are the same."
        return f"The texts part at token {self.parts_at + 1}."
