"""An output replaces only a file of its own kind that spmd wrote."""

import os

import pytest
from matplotlib.figure import Figure

from spmd.cli.chart import PICTURES, draw_chart
from spmd.errors import UserError
from spmd.executor.trace import check_trace_path
from support import jobs


@pytest.mark.parametrize("suffix", PICTURES)
def test_a_chart_replaces_only_a_chart(tmp_path, suffix):
    ours, theirs = tmp_path / f"ours{suffix.upper()}", tmp_path / f"theirs{suffix}"
    draw_chart({1: None}, ours)
    first = ours.read_bytes()
    draw_chart({1: None, 2: None}, ours)
    Figure().savefig(theirs)
    before = theirs.read_bytes()
    with pytest.raises(UserError, match="is not a chart"):
        draw_chart({1: None}, theirs)
    assert theirs.read_bytes() == before and ours.read_bytes() != first


def test_a_trace_replaces_only_our_trace(model_file, tmp_path):
    jobs.infer(model_file(), "--prompt", "hi", "--max-tokens", 1, "--trace", tmp_path / "ours")
    check_trace_path(tmp_path / "ours")
    (tmp_path / "theirs").write_text('{"traceEvents":[{"name":"paint"}]}')
    os.mkfifo(tmp_path / "pipe")
    for name in ("theirs", "pipe"):
        with pytest.raises(UserError, match="is not a trace"):
            check_trace_path(tmp_path / name)


def test_a_plan_replaces_only_a_plan(model_file, tmp_path):
    path = tmp_path / "plan.json"
    command = jobs.python("-m", "spmd.plan", "--model", model_file(), "--ranks", 1, "--save", path)
    path.write_text('\ufeff{\r\n  "format": "spmd-plan"}')
    jobs.run(command)
    path.write_text('{"prompt": "spmd-plan"}')
    assert "is not a plan" in jobs.refusal(command)
