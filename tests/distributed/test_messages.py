"""Ranks exchange typed data, and never pickles."""

import pickle
from pathlib import Path

import msgspec
import pytest

from spmd.distributed.messages import decode, encode
from support import batches, jobs

# mpi4py's lower-case methods all go through this object.
WITHOUT_PICKLE = """
import mpi4py, pickle, runpy
mpi4py.rc(initialize=False, finalize=True)
from mpi4py import MPI
def refuse(*_, **__): raise AssertionError("a message was pickled")
MPI.pickle.__init__(refuse, refuse)
pickle.loads = refuse
runpy.run_module("spmd.infer", run_name="__main__")
"""


def test_a_message_must_have_the_expected_type():
    path = Path("caf\udce9.h5")
    assert decode(encode((path, range(2))), tuple[Path, list[int]]) == (path, [0, 1])
    for data in (encode("text"), pickle.dumps(1)):
        with pytest.raises(msgspec.DecodeError):
            decode(data, list[int])


def test_a_job_runs_where_pickles_are_refused(model_file, tmp_path):
    files = "--input", batches.write_requests(tmp_path, 6), "--output", tmp_path / "out.jsonl"
    flags = "--replicas", 2, "--plan", "tensor", "--wire", "q8", "--trace", tmp_path / "trace.json"
    sampling = "--logprobs", 2, "--top-p", 0.9, "--top-k", 10**30, "--repetition-penalty", 1.1
    arguments = "--model", model_file(), *files, *flags, *sampling
    jobs.run(jobs.python("-c", WITHOUT_PICKLE, *arguments, ranks=4))
    assert [each["id"] for each in batches.read_results(tmp_path / "out.jsonl")] == [*range(6)]
