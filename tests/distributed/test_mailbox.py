"""A posted message arrives even if its sender makes no further call to MPI."""

import pytest

from support import jobs

NO_CMA = {"OMPI_MCA_smsc": "^cma"}
NO_WATCHDOG = """
import sys, spmd
from spmd.distributed.watchdog import Watchdog
Watchdog._watch = lambda self: None
options = dict(max_tokens=6, seed=1, logit_bias={n: n / 1000 for n in range(200)}, logprobs=20)
plan = dict(plan="tensor") if sys.argv[2] == "1" else dict(stages=int(sys.argv[2]))
with spmd.LLM(sys.argv[1], **plan, exact=True, device="cpu") as llm:
    answers = llm.generate(list("abcdefghijklmnop"), ignore_eos=True, **options)
    if llm.rank == 0:
        print([answer.token_ids for answer in answers])
"""


def test_a_sender_neither_waits_nor_has_to_come_back(tmp_path):
    script = f"""
import pathlib, time
from spmd.distributed.mailbox import Mailbox, Topic
from spmd.distributed.world import World
world, folder = World(), pathlib.Path({str(tmp_path)!r})
mailbox, data = Mailbox(world.fatal_copy()), bytes(range(256)) * 4096
def await_file(name):
    deadline = time.monotonic() + 30
    while not (folder / name).exists():
        if time.monotonic() > deadline:
            world.abort()
        time.sleep(0.01)
for topic in (Topic.COMMAND, Topic.RESULT, Topic.WORK, Topic.SHARD):
    if world.is_root:
        mailbox.post([1], topic, data)
        (folder / f"posted {{topic}}").touch()
        await_file(f"taken {{topic}}")
    else:
        await_file(f"posted {{topic}}")
        assert mailbox.take(0, topic, bytes) == data
        (folder / f"taken {{topic}}").touch()
mailbox.flush()
"""
    jobs.run(jobs.python("-c", script, ranks=2), **NO_CMA)


@pytest.mark.parametrize(("ranks", "stages"), [(2, 1), jobs.thorough(4, 2)])
def test_long_steps_need_no_help_from_the_watchdog(model_file, ranks, stages):
    """The biases make each step far longer than the 4 KB that MPI sends at once."""
    mpirun, *rest = jobs.python("-c", NO_WATCHDOG, model_file(), stages, ranks=ranks)
    done = jobs.run([mpirun, "--timeout", "120", *rest], **NO_CMA)
    assert done.stdout == jobs.run(jobs.python("-c", NO_WATCHDOG, model_file(), 1)).stdout
