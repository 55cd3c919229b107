"""Prints how much of a model file each rank has touched after an answer, as the kernel counts it.

python benchmarks/pages_touched.py model.h5 --ranks 4
"""

import subprocess
from pathlib import Path

import cyclopts
import psutil

from spmd.launch import mpirun


def measure(model: Path, *, ranks: int = 4, exact: bool = False) -> None:
    model = model.resolve()
    flags = ("--model", str(model), "--json", "--max-tokens", "16", "--plan", "tensor")
    flags += ("--exact",) * exact
    command, pipe = mpirun.local_command(ranks, "-m", "spmd.infer", *flags), subprocess.PIPE
    with subprocess.Popen(command, env=mpirun.environment(), stdin=pipe, stdout=pipe) as job:
        assert job.stdin and job.stdout
        job.stdin.write(b"Why is the sky blue?\n")
        job.stdin.flush()
        job.stdout.readline()
        for rank, process in enumerate(psutil.Process(job.pid).children()):
            touched = sum(each.rss for each in process.memory_maps() if each.path == str(model))
            print(f"rank {rank}: {touched / model.stat().st_size:.1%}")
        job.communicate()


if __name__ == "__main__":
    cyclopts.run(measure)
