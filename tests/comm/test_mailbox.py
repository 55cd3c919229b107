"""A posted message arrives even if its sender makes no further call to MPI."""

import pytest

from support import jobs

NO_CMA = {"OMPI_MCA_smsc": "^cma"}
NO_WATCHDOG = """
import runpy
from spmd.comm.watchdog import Watchdog
Watchdog._watch = lambda self: None
runpy.run_module("spmd.infer", run_name="__main__")
"""


def test_a_sender_neither_waits_nor_has_to_come_back(tmp_path):
    script = f"""
import pathlib, time
from spmd.comm.mailbox import Mailbox, Topic
from spmd.comm.world import World
world, folder = World(), pathlib.Path({str(tmp_path)!r})
mailbox, data = Mailbox(world.fatal_copy()), bytes(range(256)) * 4096
def await_file(name):
    deadline = time.monotonic() + 30
    while not (folder / name).exists():
        if time.monotonic() > deadline:
            world.abort()
        time.sleep(0.01)
for topic in (Topic.ORDER, Topic.ANSWER, Topic.WORK, Topic.SHARD):
    if world.is_root:
        mailbox.post([1], topic, data)
        (folder / f"posted {{topic}}").touch()
        await_file(f"taken {{topic}}")
    else:
        await_file(f"posted {{topic}}")
        assert mailbox.take(0, topic) == data
        (folder / f"taken {{topic}}").touch()
mailbox.flush()
"""
    jobs.run(jobs.python("-c", script, ranks=2), **NO_CMA)


@pytest.mark.parametrize(("ranks", "stages"), [(2, 1), jobs.thorough(4, 2)])
def test_long_steps_need_no_help_from_the_watchdog(model_file, ranks, stages):
    biases = "{" + ",".join(f'"{n}": 0.{n}' for n in range(200)) + "}"
    flags = "--prompt", "x" * 400, "--max-tokens", 8, "--seed", 1, "--logit-bias", biases, "--exact"
    flags += "--repetition-penalty", 1.1, "--ignore-eos"

    def launch(*words, ranks):
        mpirun, *rest = jobs.python("-c", NO_WATCHDOG, *words[2:], ranks=ranks)
        return [mpirun, "--timeout", "60", "--mca", "smsc", "^cma", *rest]

    (answer,) = jobs.infer(model_file(), *flags, "--stages", stages, ranks=ranks, launch=launch)
    assert answer["token_ids"] == jobs.infer(model_file(), *flags)[0]["token_ids"]
