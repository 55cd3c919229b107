"""A chat through a pseudo-terminal, which is the job's controlling terminal as under a shell."""

import json
import os
import select
import signal
import subprocess
import sys
import termios
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from spmd.io.resolve import resolve
from support import jobs, tiny

ATTACH = "import os, sys; os.setsid(); os.dup2(os.open(sys.argv[1], os.O_RDWR), 0); "
ATTACH += "os.execvp(sys.argv[2], sys.argv[2:])"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = tiny.BASE | {"max_position_embeddings": 8192}
    return resolve(str(tiny.write_checkpoint(tmp_path_factory.mktemp("long") / "m", config)), "f16")


@contextmanager
def chat(model, ranks, typed_ahead=b""):
    """On leaving, checks that the terminal is as it was."""
    master, slave = os.openpty()
    before, shown, stop = termios.tcgetattr(slave), bytearray(), threading.Event()

    def watch():
        while not stop.is_set():
            if select.select([master], [], [], 0.05)[0]:
                shown.extend(os.read(master, 1 << 16))

    def press(keys):
        subprocess.run(["cat"], input=keys, stdout=master, check=True)

    flags = "--model", model, "--raw", "--json", "--max-tokens", 1, "--device", "cpu"
    command = jobs.python("-m", "spmd.infer", *flags, "--context", 8192, ranks=ranks)
    (watcher := threading.Thread(target=watch)).start()
    try:
        press(typed_ahead)
        with jobs.started([sys.executable, "-c", ATTACH, os.ttyname(slave), *command]) as job:
            while "Type a message" not in (line := job.stderr.readline()):
                assert line
            yield SimpleNamespace(job=job, press=press, shown=shown)
            job.communicate(timeout=60)
        assert termios.tcgetattr(slave) == before
    finally:
        stop.set()
        watcher.join()
        os.close(master)
        os.close(slave)


def next_prompt(job):
    return tiny.byte_tokenizer().decode(json.loads(job.stdout.readline())["prompt_token_ids"])


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_long_line_is_whole_and_the_erase_keys_work(model, ranks):
    with chat(model, ranks) as terminal:
        terminal.press(b"x" * 5000 + b" end\r")
        assert next_prompt(terminal.job) == "x" * 5000 + " end"
        terminal.press("no\x15one twé\x7fo\x04 gone \x17three\r".encode())
        assert next_prompt(terminal.job) == "one two three"
        jobs.until(lambda: "twé\b \bo".encode() in terminal.shown)
        terminal.press(b"\x04")
    assert terminal.job.returncode == 0 and terminal.shown.count(b"x") == 5000


def test_a_line_that_was_cut_before_the_prompt_is_not_answered(model):
    with chat(model, None, typed_ahead=b"x" * 5000 + b"\r") as terminal:
        terminal.press(b"again\r\x04")
        assert next_prompt(terminal.job) == "again"


@pytest.mark.parametrize(
    ("ranks", "ending"),
    [(None, "Ctrl-C"), (2, "Ctrl-C"), (2, "kill"), jobs.thorough(None, "error")],
)
def test_the_terminal_is_restored_however_the_job_ends(model, ranks, ending):
    with chat(model, ranks) as terminal:
        if ending == "kill":
            for rank in psutil.Process(terminal.job.pid).children():
                rank.send_signal(signal.SIGKILL)
        else:
            terminal.press(b"\x03" if ending == "Ctrl-C" else b"x" * 9000 + b"\r")
