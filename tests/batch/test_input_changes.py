"""Running again after the input has changed, with no model."""

import json
from pathlib import Path

import pytest

from spmd.batch.input_changes import InputChanges, replaced_path
from spmd.batch.job_file import Job, JobFile
from spmd.batch.requests_file import RequestsFile
from spmd.batch.results_file import ResultsFile
from spmd.errors import UserError
from support import batches


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def requests_of(out, lines, part=None):
    text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    out.with_name("in").write_text(text)
    return RequestsFile(out.with_name("in"), part)


def run(out, *lines, part=None):
    """Answers each line with its prompt, and returns the ids that had no result."""
    requests, results = requests_of(out, lines, part), ResultsFile(out)
    keys = list(requests.keys.items())
    job = Job(input=requests.digest, part=requests.part, model="m", settings={}, lines=keys)
    try:
        if earlier := JobFile(out).check(job):
            job = InputChanges(out, earlier, requests).apply(job)
        results.begin(job)
        missing = [line for line in requests if line.id not in results.done]
        for line in missing:
            result = {"error": line.problem} if line.problem else {"text": line.fields["prompt"]}
            results.write({"id": line.id} | result)
    finally:
        results.close()
    return [line.id for line in missing]


def texts(path):
    return [(each["id"], each.get("text")) for each in batches.read_results(path)]


def line(id, prompt=None):
    return {"id": id, "prompt": prompt or id}


def test_only_changed_lines_are_answered_and_no_answer_is_lost(out):
    run(out, line("a"), line("b"), '{"id": "c", "prompt', "{", line("gone"))
    out.chmod(0o600)
    lines = line("new"), '{"id":"a","prompt":"a"}', line("b", "B"), line("c"), line("d")
    assert run(out, *lines) == ["new", "b", "c", "d"]
    assert texts(out) == [("a", "a"), ("b", "B"), *((id, id) for id in ("c", "d", "gone", "new"))]
    assert texts(replaced_path(out)) == [("b", "b")] and out.stat().st_mode & 0o777 == 0o600
    assert run(out, *lines, line("gone")) == []
    assert sorted(each.name for each in out.parent.iterdir()) == [
        *("in", "out", "out.job", "out.replaced")
    ]


@pytest.mark.parametrize("killed_at", [None, 0, 1])
def test_lines_with_no_id_keep_their_answers_when_they_move(out, monkeypatch, killed_at):
    a, b, c = ({"prompt": each} for each in "abc")
    run(out, a, b, b)
    if killed_at is not None:  # before the job file is renamed into place, or before the results
        rename, calls = Path.replace, iter(range(2))

        def replace(path, target):
            if next(calls) == killed_at:
                raise KeyboardInterrupt
            rename(path, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "replace", replace)
            run(out, c, a, b, b, b)
    assert run(out, c, a, b, b, b) == ["request-1", "request-5"]
    assert "".join(text for _, text in texts(out)) == "cabbb"


def test_a_line_that_moves_to_another_part_is_not_answered_in_both(out):
    run(out, *map(line, "abcd"), part="1/2")
    assert run(out, *map(line, "abdc"), part="1/2") == ["d"]
    assert texts(out) == [("a", "a"), ("d", "d")]


def test_an_unrelated_input_is_refused_only_if_there_are_answers(out):
    run(out, '{"id": "a"')
    assert run(out, line("a")) == ["a"]
    with pytest.raises(UserError, match="shares no line"):
        run(out, line("a", "another"))
    assert texts(out) == [("a", "a")]


def test_a_job_of_version_1_takes_appended_lines_and_then_any_change(out):
    lines = '{"id": "a", "prompt": "cut', line("b")
    digest = requests_of(out, lines).digest
    JobFile(out).write(Job(version=1, input=digest, part=(0, 1), model="m", settings={}))
    out.write_text('{"id":"request-1","error":"line 1: ...","line":1}\n{"id":"b","text":"b"}\n')
    with pytest.raises(UserError, match="by an older spmd"):
        run(out, line("a"), line("b"))
    assert run(out, *lines, line("c")) == ["c"]
    assert run(out, line("a"), line("b"), line("c")) == ["a"]
    assert texts(out) == [(id, id) for id in "abc"]
