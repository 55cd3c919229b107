"""Run on every rank: prefills most of each case, decodes the rest, and saves all logits."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np

from spmd.cli.job import job, lead
from spmd.engine.sequence import CachedSequence
from spmd.engine.settings import ModelSettings


def save(tokens, path, runner):
    sequence = CachedSequence(runner)
    rows = [step.copy() for step in sequence.steps(tokens[:-12], every_row=True)]
    rows += [sequence.extend([token])[None].copy() for token in tokens[-12:]]
    np.save(path, np.concatenate(rows))


folder = Path(sys.argv[1])
with job() as world:
    for n, (model, tokens) in enumerate(json.loads((folder / "cases.json").read_text())):
        lead(
            world,
            ModelSettings(model=model, context=256),
            partial(save, tokens, folder / f"{n}.npy"),
        )
