"""The multi-token head: its logits, the text that it leaves unchanged, and where it is run."""

import json
import pickle
from functools import cache

import numpy as np
import pytest

from spmd.io.repack import repack
from spmd.io.sources.opening import open_source
from support import jobs, mtp_forward, tiny

TOLERANCE = 0.02  # of logits that are about 1; the KV cache is f16
SPLIT, ONE = {"mtp_placement": "split"}, {"mtp_placement": "one"}
FULL, REDUCED = {"mtp_vocabulary": "full"}, {"mtp_vocabulary": "reduced"}
PIPELINE = {"plan": "pipeline", "stages": 2}


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("mtp")
        source = tiny.write_checkpoint(folder / name, mtp_forward.CONFIGS[name])
        repack(open_source(str(source)), folder / "model.h5", "f16")
        return folder / "model.h5"

    return make


def check_drafts(folder, cases, ranks=None, launch=jobs.python):
    """Each case is a config's name, a model file and options."""
    (folder / "cases.json").write_text(json.dumps([case[1:] for case in cases], default=str))
    jobs.run(launch(jobs.HERE / "write_drafts.py", folder, ranks=ranks))
    for n, (name, _, options) in enumerate(cases):
        head, errors = mtp_forward.Head(mtp_forward.CONFIGS[name]), []
        plan, outcomes = pickle.loads((folder / f"{n}.pickle").read_bytes())
        assert plan["is_split"] == (options.get("mtp_placement") != "one")
        is_reduced = options.get("mtp_vocabulary") == "reduced"
        ids = [*range(64), *range(288, 300)] if is_reduced else list(range(300))
        for outcome in outcomes:
            hidden = head.hidden_of(outcome["logits"])
            for length, draft, logits in outcome["drafts"]:
                assert np.flatnonzero(np.isfinite(logits[:300])).tolist() == ids
                expected = head.logits(outcome["tokens"][:length], hidden, draft)
                errors.append(np.abs(logits[ids] - expected[ids]).max())
        assert len(errors) > 100 and max(errors) < TOLERANCE, (name, options, np.sort(errors)[-5:])
        for event in ("cached", "accepted", "was_preempted"):
            assert any(each[event] and each["drafts"] for each in outcomes), event
        print(name, options, len(errors), np.sort(errors)[-3:])


def test_the_head_agrees_with_numpy_on_one_rank(with_head, tmp_path):
    cases = [("dense", FULL), ("moe", FULL), ("dense", REDUCED)]
    check_drafts(tmp_path, [(name, with_head(name), SPLIT | options) for name, options in cases])


def test_the_head_agrees_with_numpy_on_three_ranks(with_head, tmp_path):
    cases = [
        ("dense", SPLIT | FULL | {"cluster": {"exact": True}}),
        ("moe", SPLIT | REDUCED | {"cluster": {"experts": "whole"}}),
        ("moe", ONE | FULL),
        ("dense", SPLIT | FULL | {"cluster": PIPELINE}),
        ("moe", ONE | REDUCED | {"cluster": PIPELINE | {"shares": "0,1,1"}}),
    ]
    check_drafts(tmp_path, [(name, with_head(name), options) for name, options in cases], 3)
