"""What has been typed into forms and not yet applied. The page reports each keystroke."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Drafts:
    typed: dict[str, dict[str, str]] = field(default_factory=dict)
    """By form, and then by field. A box that is not ticked is the empty text."""
    _drops: Counter[str] = field(default_factory=Counter)

    def of(self, form: str) -> Mapping[str, str]:
        return self.typed.get(form, {})

    def note(self, form: str, name: str, value: str) -> None:
        self.typed.setdefault(form, {})[name] = value

    def drop(self, form: str) -> None:
        """With the forms inside it, which are named `form/part`."""
        self.typed = {k: v for k, v in self.typed.items() if k.partition("/")[0] != form}
        self._drops[form] += 1

    def id(self, form: str) -> str:
        """A browser keeps what was typed into an element, until another takes its place."""
        return f"{form}-form-{self._drops[form]}"
