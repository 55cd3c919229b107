"""Running the programs that a benchmark compares."""

import subprocess
import sys

from spmd.launch import mpirun


def output(*command: object) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, env=mpirun.environment(), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout
