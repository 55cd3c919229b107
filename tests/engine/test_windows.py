"""Speculation across the stages of a pipeline, and how a draft follows the cost of a step."""

import json

import pytest

from spmd.engine.sequence import Sequence
from spmd.engine.speculation import Speculator
from support import jobs


@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("llama3", 4, {}),
        jobs.thorough("qwen2-window", 3, {}),
        jobs.thorough("qwen3-moe", 4, {"stages": 3, "exact": True}),
        jobs.thorough("qwen3.5", 3, {}),
    ],
    ids=str,
)
def test_windows_in_flight_change_no_answer(model_file, name, ranks, options):
    arguments = model_file(name, "q4"), model_file(name, "q4_0"), json.dumps(options)
    done = jobs.run(jobs.python(jobs.HERE / "check_windows.py", *arguments, ranks=ranks))
    _, *drafting = map(json.loads, done.stdout.splitlines())
    assert len(drafting) == 2
    for seen in drafting:
        assert seen["drafted"]
        if name == "qwen3.5":  # it is recurrent
            assert seen["windows"] == 1
        else:  # the count is taken when a step has just been collected
            assert seen["windows"] == options.get("stages", ranks) - 1 and seen["spoiled"]


class Repeating(Sequence):
    """A request whose text repeats itself, with no limit to its length."""

    end = slots = 1000

    def __init__(self, repeated=4):
        super().__init__([*range(60), *range(repeated)])


def speculator_after_steps(fixed, per_row):
    speculator = Speculator(None)
    for _ in range(200):
        rows = 1 + speculator.propose([Repeating()], 99)[0].sent
        for each in (rows, 1):  # every other step finds no draft
            speculator.record_step(1, each, 1 + each // 2, fixed + per_row * each, 0)
    return speculator


def test_a_draft_follows_the_cost_of_sync():
    """Latency adds to a step's fixed cost, and a narrow link to that of each row."""
    costs = (0.03, 0.04), (0.03, 0.01), (0.3, 0.01)
    narrow, plain, late = (speculator_after_steps(*each) for each in costs)
    lengths = [each.propose([Repeating()], 99)[0].sent for each in (narrow, plain, late)]
    assert lengths[0] < lengths[1] < lengths[2]


def test_more_stages_get_shorter_windows():
    speculator = speculator_after_steps(0.1, 0.01)
    rows = [speculator.propose_window(Repeating(30), 99, each, True) for each in (2, 8, 99)]
    assert rows[0] > rows[1] > rows[2] == 1
