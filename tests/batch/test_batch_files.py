"""The files of a batch job, with no model."""

import errno
import fcntl
import json
import os
import shutil
import subprocess
import threading

import pytest

from spmd.batch import results_file
from spmd.batch.job import BatchJob
from spmd.batch.job_file import Job, JobFile
from spmd.batch.recover_id import recover_id
from spmd.batch.requests_file import RequestsFile
from spmd.batch.results_file import ResultsFile
from spmd.errors import UserError
from spmd.protocol.generation import GenerationRequest
from support import batches

JOB = Job(input="input", part=(0, 1), model="model", settings={})
CHANGES = {
    "sed": lambda path: subprocess.run(["sed", "-i", "2d", path], check=True),
    "save": lambda path: path.write_bytes(path.read_bytes().splitlines(keepends=True)[0]),
    "save with a BOM": lambda path: path.write_text(path.read_text(), "utf-8-sig", newline="\r\n"),
    "save with no newline": lambda path: path.write_text(path.read_text().strip()),
    "move": lambda path: path.rename(path.with_name("moved")),
    "delete": lambda path: path.unlink(),
    "delete the folder": lambda path: shutil.rmtree(path.parent),
    "empty": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, 30),
    "same size": lambda path: path.write_text(" " * (path.stat().st_size - 1) + "\n"),
}


def begun(path, ids):
    results = ResultsFile(path)
    results.begin(JOB)
    for id in ids:
        results.write({"id": id, "text": "a"})
    return results


def ids_in(path):
    return sorted(json.loads(line)["id"] for line in path.read_bytes().splitlines() if line.strip())


@pytest.mark.parametrize("later", [[], [4, 5]])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_file_gets_every_result_back(tmp_path, monkeypatch, change, later):
    monkeypatch.setattr(results_file, "SETTLE_SECONDS", 0)
    (path := tmp_path / "folder" / "out").parent.mkdir()
    begun(path, [0, 1]).close()
    results = begun(path, [2, 3])
    CHANGES[change](path)
    for id in later:
        results.write({"id": id, "text": "a"})
    results.save()
    results.check_undamaged()
    assert ids_in(path) == sorted(results.done) == [0, 1, 2, 3, *later]
    JobFile(path).check(JOB)
    with pytest.raises(UserError, match="another job is writing"):
        ResultsFile(path)


def test_an_editor_may_finish_saving(tmp_path, monkeypatch):
    results = begun(path := tmp_path / "out", [0, 1])
    edited = path.read_text().replace('"a"', '"edited"')
    with path.open("w", buffering=1) as editor:
        lines = iter(edited.splitlines(keepends=True))
        monkeypatch.setattr(results_file.time, "sleep", lambda _: editor.write("".join(lines)))
        results.write({"id": 2, "text": "a"})
    assert [each["text"] for each in batches.read_results(path)] == ["edited", "edited", "a"]


def test_a_line_that_an_edit_damages_is_kept_and_reported(tmp_path):
    results = begun(path := tmp_path / "out", [0, 1])
    path.write_text(path.read_text().replace('{"id":1', "notes"))
    saving = threading.Thread(target=results.save)  # as a signal does
    saving.start()
    saving.join()
    with pytest.raises(UserError, match="line 2 is damaged"):
        results.check_undamaged()
    assert path.read_text().splitlines()[1:] == ['notes,"text":"a"}', '{"id":1,"text":"a"}']


def test_foreign_text_beside_an_old_job_file_is_left_alone(tmp_path):
    begun(path := tmp_path / "out", [0]).close()
    path.write_text("notes")
    with pytest.raises(UserError, match="line 1 is damaged"):
        begun(path, [])
    assert path.read_text() == "notes"


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524])
def test_a_file_system_without_locks(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    results = begun(path := tmp_path / "out", [0, 1])
    path.unlink()
    results.save()
    with pytest.raises(UserError, match="another job is writing"):
        ResultsFile(path)
    results.close()
    assert ids_in(path) == [0, 1] and len(list(tmp_path.iterdir())) == 2  # no lock is left


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("name", ["out", "out.job", "trace"])
def test_no_output_may_be_the_input(tmp_path, name, link):
    input = tmp_path / ("in" if link else name)
    input.write_text(text := '{"format": "spmd-job"}\n')
    if link:
        link(input, tmp_path / name)
    with pytest.raises(UserError, match="same file as --input"):
        BatchJob(input, tmp_path / "out", None, GenerationRequest(), tmp_path / "trace")
    assert input.read_text() == text


def test_outputs_spare_each_other_and_foreign_files(tmp_path):
    input, out = batches.write_requests(tmp_path, 1), tmp_path / "out"
    with pytest.raises(UserError, match="--trace is the same file as --output"):
        BatchJob(input, out, None, GenerationRequest(), out)
    (tmp_path / "out.job").write_text("#SBATCH --nodes=4")
    with pytest.raises(UserError, match=r"out\.job exists and is not a job file"):
        BatchJob(input, out, None, GenerationRequest())


@pytest.mark.parametrize(
    ("line", "id"),
    [
        (b'{"id": "a", "prompt": "cut', "a"),
        (b'{"prompt": "\xff", "id": 7}', 7),
        (b'{"prompt": "\\ud800", "id": "\\u00e9"}', "é"),
        (b'{"messages": [{"id": "inner"}], "id": -3,}', -3),
        (b'{"prompt": "a 5" nail", "id": "b"}', "b"),
        (b"{'id': 'c', 'prompt': 'hi'}", "c"),
        (b'{"messages": [{"role": "user", "id": "inner"}', None),
        (b'{"prompt": "\\"id\\": 4, ', None),
        (b'{"id": 12', None),
        (b'{"id": 1.5}', None),
        (b'{"id": "\xff"}', None),
    ],
)
def test_a_bad_line_keeps_its_id(line, id):
    assert recover_id(line) == id


def test_a_recovered_id_yields_to_other_lines(tmp_path):
    lines = ['{"id": "a",', '{"id": "a"}', '{"id": "b",', '{"id": "b",', '{"id": "request-1",']
    (path := tmp_path / "in").write_text("\n".join(lines))
    ids = [line.id for line in RequestsFile(path, None)]
    assert ids == ["request-1", "a", "b", "request-4", "request-5"]
    assert RequestsFile(path, "1/2").keys.keys() == set(ids[::2])


def test_version_1_left_out_a_repetition_penalty_of_1(tmp_path):
    (path := tmp_path / "out").write_text("{}")
    explicit = Job(input="input", part=(0, 1), model="model", settings={"repetition_penalty": 1.0})
    JobFile(path).write(Job(version=1, input="input", part=(0, 1), model="model", settings={}))
    JobFile(path).check(explicit)
    JobFile(path).check(JOB)
    JobFile(path).write(JOB)
    with pytest.raises(UserError, match="another repetition_penalty"):
        JobFile(path).check(explicit)
