"""Prints the time of a step that verifies draft tokens, over that of a plain step.

python benchmarks/verify_cost.py model.h5
"""

import statistics
import time
from pathlib import Path

import cyclopts
import numpy as np

import spmd
from spmd.executor.worker import Step
from spmd.kernels.backend import Segment, StateSlots, pages_for
from spmd.sampling.sampler import SampleRequest, SamplingParams

CONTEXT = 512


def measure(model: Path, *, drafts: int = 3, rounds: int = 40) -> None:
    """The two kinds of step take turns. All drafts are accepted, which costs the most."""
    rng, start, seconds = np.random.default_rng(0), 0, {0: [], drafts: []}
    with spmd.LLM(model, draft="none", device="cpu", batch=1, context=CONTEXT) as llm:
        runner = llm._runner
        vocabulary, tables = runner.manifest.spec.vocabulary, [list(range(pages_for(CONTEXT)))]
        greedy = SampleRequest(SamplingParams(0), 0, vocabulary)
        for _ in range(rounds):
            # Only the second step of each kind follows its like, as it would in use.
            for accepted, count in ((0, drafts), (drafts, drafts), (drafts, 0), (0, 0)):
                tokens = rng.integers(vocabulary, size=count + 1).tolist()
                state = StateSlots(accepted=accepted)
                segment = Segment(tokens, start, tables, count + 1, count, state)
                started = time.perf_counter()
                runner.submit(Step([segment], [greedy] * len(tokens)))
                runner.collect()
                if accepted == count:
                    seconds[count].append(time.perf_counter() - started)
                start += len(tokens)
    print(statistics.median(seconds[drafts]) / statistics.median(seconds[0]))


if __name__ == "__main__":
    cyclopts.run(measure)
