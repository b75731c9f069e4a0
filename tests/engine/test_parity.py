"""Whatever the stock flow builds and runs of ExecuTorch's own operator suite, hetq does."""

import random
from pathlib import Path

import pytest

from hetq.lowering.workers import Workers

pytestmark = pytest.mark.extras


def test_seeded_cases_in_every_form(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    parity, judge = __import__("parity"), Workers(1)
    cases = random.Random(14).sample(list(parity.cases()), 12)
    try:
        found = {
            (case.name, form): parity.outcome(case, form, judge)
            for case in cases
            for form in parity.FORMS
        }
    finally:
        judge.shutdown()
    assert {key: said for key, (kind, said) in found.items() if kind == parity.MISS} == {}
    assert sum(kind == "hetq" for kind, _ in found.values()) > len(found) / 2
