from tests.strategies.secure.fuzz import fuzz
from tests.strategies.secure.parties import STEPS


def test_changed_messages_are_answered_or_refused_and_crash_neither_side():
    outcomes = fuzz(0, lambda outcomes: outcomes.total() < 1000)
    for step in STEPS:
        assert outcomes[f"request, {step}, refused"]
        assert outcomes[f"reply, {step}"]
