"""Run on every rank: answers a long prompt, and saves how much KV cache the rank has."""

import json
import sys
from pathlib import Path

import numpy as np
import tiny

import spmd
from spmd.kernels.cpu.workspace import SequenceMemory

model, folder, options = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
caches, allocate = [], SequenceMemory.allocate


def record(program, capacity):
    memory = allocate(program, capacity)
    caches.extend(each.pages for each in memory.caches.values())
    return memory


SequenceMemory.allocate = record
with spmd.LLM(model, device="cpu", draft="none", context=2200, batch=1, **options) as llm:
    prompt = "".join(chr(97 + token % 26) for token in tiny.LONG_TOKENS)
    (answer,) = llm.generate([prompt], raw=True, max_tokens=20, temperature=0, ignore_eos=True)
    found = {
        "allocated": sum(each.nbytes for each in caches),
        "written": sum(2 * int(np.count_nonzero(each.view(np.uint16))) for each in caches),
        "tokens": answer.prompt_token_ids + answer.token_ids,
    }
    (folder / f"{llm.rank}.json").write_text(json.dumps(found))
