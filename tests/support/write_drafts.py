"""Run on every rank: generates with an MTP head, and saves the logits of every draft token.

Requests come alone, in a batch, after prefix hits and with too few pages. Their few favoured tokens
make drafts right now and then, and some steps have no draft.
"""

import json
import pickle
import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import structs

from spmd.cli.job import job, lead
from spmd.comm import communicator
from spmd.config import ModelSettings, RankSettings, SamplingSettings
from spmd.engine import speculation
from spmd.engine.engine import Engine
from spmd.engine.mtp_drafter import MtpDrafter
from spmd.executor.sequence import CachedSequence
from spmd.io.model_file import Manifest
from spmd.kernels.backend import Candidates
from spmd.parallel.config import ParallelConfig
from spmd.planner.workload import Workload
from spmd.sampling.draft_request import DraftRequest
from spmd.sampling.logits_requests import AllLogits

FAVOURED = {5: 6.0, 40: 6.0}
SHARED = np.random.RandomState(1).randint(0, 259, 64).tolist()
PROMPTS = [[7], [*SHARED, 1, 2, 3], [*SHARED, 9], SHARED[:40], SHARED[:33], SHARED[::-1]]
PROPOSE, RESULT, SHORTLIST = MtpDrafter.propose, DraftRequest.result, DraftRequest.shortlist
choices, drafts = random.Random(0), []


def run_model(speculator, limits, threshold, rate):
    """Drafts up to three tokens, whether that pays or not."""
    found = {request: speculation.Draft() for request in limits}
    lengths = {each: min(limit, choices.choice([0, 0, 1, 3])) for each, limit in limits.items()}
    while wanted := {each: d.tokens for each, d in found.items() if d.sent < lengths[each]}:
        if not (proposals := speculator._model.propose(wanted)[0]):
            break
        for request, (token, _) in proposals.items():
            speculator._add(found[request], token, speculation.FIRST_OF_MODEL, -1)
    return found


def whole_shortlist(request, logits, first_id):
    return Candidates(np.arange(len(logits)) + first_id, logits.copy())


def result_with_logits(request, candidates, masses):
    row = np.full(candidates.ids.max() + 1, np.nan, np.float32)
    row[candidates.ids] = candidates.logits
    usual = SHORTLIST(request, np.nan_to_num(row, nan=-np.inf), 0)
    return RESULT(request, usual, masses)._replace(top=row.tobytes())


def propose(drafter, wanted):
    runner, samples = drafter._runner, []
    collect = runner.collect
    runner.collect = lambda: samples.extend(collect()) or samples
    proposals = PROPOSE(drafter, wanted)
    del runner.collect
    for (request, draft), sample in zip(wanted.items(), samples, strict=False):
        logits = np.frombuffer(sample.top, np.float32)
        drafts.append((request, len(request.tokens), list(draft), logits))
    return proposals


def target_logits(runner, tokens):
    sequence, chunks = CachedSequence(runner), range(0, len(tokens), 16)
    pieces = (tokens[start : start + 16] for start in chunks)
    rows = [row for each in pieces for row in sequence.extend(each, [AllLogits()] * len(each))]
    return np.array([np.frombuffer(row, np.float32) for row in rows])


def save(path, runner):
    engine, requests, preempted = Engine(runner), [], []
    preempt = engine._scheduler._preempt
    engine._scheduler._preempt = lambda each: (preempted.append(each), preempt(each))
    for prompts in (PROMPTS[:1], PROMPTS[1:2], PROMPTS[2:3], PROMPTS[3:], PROMPTS[:1]):
        for prompt in prompts:
            sampling = {"temperature": 1, "seed": len(requests), "logit_bias": FAVOURED}
            settings = SamplingSettings(max_tokens=40, ignore_eos=True, **sampling)
            requests.append(engine.add(prompt, settings))
        while engine.is_busy:
            engine.step()
    outcomes = [
        {
            "tokens": request.tokens,
            "logits": target_logits(runner, request.tokens),
            "drafts": [rest for owner, *rest in drafts if owner is request],
            "cached": request.completion.cached_tokens,
            "accepted": request.completion.drafted_tokens,
            "was_preempted": request in preempted,
        }
        for request in requests
    ]
    path.write_bytes(pickle.dumps((structs.asdict(runner.mtp), outcomes)))


communicator.PASS_BYTES_PER_S, communicator.MIN_OVERLAP_ROWS = -1, 8  # halve steps between hosts
speculation.Speculator._look_up = lambda *_: speculation.Draft()
speculation.Speculator._run_model, MtpDrafter.propose = run_model, propose
DraftRequest.shortlist, DraftRequest.result = whole_shortlist, result_with_logits
folder = Path(sys.argv[1])
with job() as world:
    for n, (model, options) in enumerate(json.loads((folder / "cases.json").read_text())):
        if options.pop("is_shipped", False):
            Manifest.open_if_here = lambda self: None
        cluster = ParallelConfig(**{"plan": "tensor"} | options.pop("cluster", {}))
        options |= {"rank": RankSettings(device=options.pop("device", "cpu")), "cluster": cluster}
        settings = ModelSettings(model=model, draft="mtp", context=128, cache_tokens=224, **options)
        lead(world, settings, partial(save, folder / f"{n}.pickle"), Workload(sequences=3))
