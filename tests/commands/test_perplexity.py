import json

import numpy as np
import pytest

from support import deci_forward, jobs, tiny

TEXT = "The quick brown fox jumps over the lazy dog.\n" * 15


def command(model, path, *flags, ranks=None):
    flags = ("--model", model, "--text", path, "--json", *flags)
    return jobs.python("-m", "spmd.perplexity", *flags, ranks=ranks)


@pytest.mark.parametrize(
    ("ranks", "encoding", "newline"), [(1, "utf-8", "\n"), (3, "utf-8-sig", "\r\n")]
)
def test_whole_windows_are_scored_from_a_fresh_start(
    model_file, tmp_path, ranks, encoding, newline
):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    surprises = []
    for window in np.reshape(tiny.byte_tokenizer().encode(TEXT).ids[:600], (2, 300)):
        logits = deci_forward.logits(tiny.CONFIGS["deci"], window[:-1])
        surprises += [*np.log(np.exp(logits).sum(-1)) - logits[range(299), window[1:]]]
    done = jobs.run(command(model_file("deci"), tmp_path / "text", "--context", 300, ranks=ranks))
    expected = {"perplexity": pytest.approx(np.exp(np.mean(surprises)), rel=1e-3), "tokens": 598}
    assert json.loads(done.stdout) == expected


def test_a_text_shorter_than_a_window_is_refused(model_file, tmp_path):
    (tmp_path / "text").write_text("short")
    assert "has 5 tokens" in jobs.refusal(command(model_file(), tmp_path / "text", ranks=2))
