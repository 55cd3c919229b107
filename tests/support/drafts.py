"""Checking a draft model's own tokens, which a mistake in its cache would not show in the text."""

from spmd.engine import speculation


def record_acceptance(monkeypatch):
    """Makes the draft model draft at every step. Returns a list of whether each token was right."""
    monkeypatch.setattr(speculation, "MARGIN", 0)
    monkeypatch.setattr(speculation, "RETRY_STEPS", -1)
    checked, learn = [], speculation.Speculator.learn

    def record(self, draft, tokens):
        rows = zip(draft.tokens, draft.kinds, tokens, strict=False)
        checked.extend(a == b for a, kind, b in rows if kind >= speculation.FIRST_OF_MODEL)
        learn(self, draft, tokens)

    monkeypatch.setattr(speculation.Speculator, "learn", record)
    return checked
