"""The engine over a model with recurrent layers. test_llm.py checks that its text never changes."""

from itertools import pairwise

import numpy as np
import pytest
from tokenizers import AddedToken

import spmd
from spmd.io.outline import with_quant
from spmd.io.sources.checkpoint import read_spec
from spmd.kernels.backend import PAGE
from spmd.kernels.cpu.workspace import SequenceMemory
from spmd.parallel.config import ParallelConfig
from spmd.planner.replicas import decide
from spmd.planner.search import Planner
from spmd.planner.workload import Workload
from spmd.topology.cluster_file import Machines, build_cluster
from support import jobs, tiny
from support.drafts import record_acceptance

TEXT = "".join(np.random.default_rng(0).choice(list("abcdef "), 900))
GREEDY = {"temperature": 0, "logprobs": 1, "ignore_eos": True}


def test_a_turn_after_dropped_reasoning_starts_from_the_last_prompt(model_file):
    """Each prompt ends by opening the reasoning, and the history has neither that nor its text."""
    system, histories = f"<|im_start|>{TEXT[:200]}<|im_end|>", []
    for turn in range(4):
        histories.append("".join(histories[-1:] or system) + TEXT[200 + 90 * turn :][: 75 + turn])
    prompts = [f"{each}<t>" for each in (*histories, system + TEXT[700:])]
    with spmd.LLM(model_file("qwen3.5"), batch=1, device="cpu") as llm:
        chat = [llm.generate(each, raw=True, max_tokens=150, **GREEDY) for each in prompts]
        llm._engine._reset()
        fresh = llm.generate(prompts[3], raw=True, max_tokens=150, **GREEDY)
    assert (fresh.cached_tokens, fresh.logprobs) == (0, chat[3].logprobs)
    for earlier, later in pairwise(chat[:4]):
        assert 0 < len(earlier.prompt_token_ids) - later.cached_tokens < PAGE + 8
    assert chat[-1].cached_tokens == 200 // PAGE * PAGE  # another chat finds the system prompt


def test_a_question_after_tool_calls_starts_from_the_last_question(tmp_path):
    """Reasoning stays in the prompt between tool calls, and all goes at the user's next turn."""
    source = tiny.write_checkpoint(tmp_path / "model", tiny.CONFIGS["qwen3.5"])
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([AddedToken("<think>", special=False)])
    tokenizer.save(str(source / "tokenizer.json"))
    (source / "chat_template.jinja").write_text("{{ messages }}<think>")
    options = {"raw": True, "max_tokens": 33, "logit_bias": {tokenizer.token_to_id("e"): 100}}
    with spmd.LLM(source, batch=1, device="cpu", quant="f16") as llm:
        history, questions = "", []
        for turn in range(6):
            history += TEXT[100 * turn :][:100]
            prompt, calls = history, []
            for _ in range(4):
                calls.append(llm.generate(f"{prompt}<think>", **options))
                prompt += f"<think>{calls[-1].text}{TEXT[-40:]}"
            assert all(b.cached_tokens > a.cached_tokens for a, b in pairwise(calls))
            questions.append(calls[0])
    for earlier, later in pairwise(questions):
        assert len(earlier.prompt_token_ids) - later.cached_tokens < PAGE + 8


def test_a_recurrent_model_that_drafts_for_itself_is_always_right(model_file, monkeypatch):
    """A draft model with a wrong state would change no text, so its tokens are checked."""
    checked = record_acceptance(monkeypatch)
    model, prompts = model_file("qwen3.5"), [TEXT[:300] + TEXT[n:][:n] for n in (1, 9, 40, 70)]
    with spmd.LLM(model, draft=str(model), batch=2, device="cpu") as llm:
        llm.generate(prompts, raw=True, max_tokens=90, **GREEDY)
    assert len(checked) > 100 and all(checked)


@pytest.mark.parametrize("batch", [1, 5])
def test_the_planner_counts_the_state_that_is_allocated(model_file, monkeypatch, batch):
    allocated, allocate = [], SequenceMemory.allocate

    def record(program, capacity):
        memory = allocate(program, capacity)
        allocated.extend(part.nbytes for state in memory.states.values() for part in state)
        return memory

    monkeypatch.setattr(SequenceMemory, "allocate", record)
    sizes = {"context": 512, "cache_tokens": 8192}
    with spmd.LLM(model_file("qwen3.5"), device="cpu", batch=batch, **sizes) as llm:
        header, workload = llm._runner.manifest.header, Workload(**sizes, sequences=batch)
    planner = Planner(header, build_cluster([Machines()]), ParallelConfig(), workload)
    assert planner.choose().forecast.state_bytes(8192)[0] == sum(allocated)


def test_a_server_that_is_short_of_memory_runs_fewer_sequences():
    """The 27B's state is 157 MB, so that 32 sequences and their snapshots would take 18 GB."""
    header = with_quant(read_spec(jobs.HERE.parent / "shapes" / "qwen3.5-27b"), "q4")
    workload = Workload(sequences=32, is_server=True)

    def decision(memory):
        cluster = build_cluster([Machines(count=2, memory=memory)])
        return decide(Planner(header, cluster, ParallelConfig(), workload), 1)

    tight, ample = decision("11G"), decision("64G")
    assert 4 <= tight.sequences < 32 and tight.context >= 8192
    assert any(f"{tight.sequences} sequences" in remark for remark in tight.remarks)
    assert (ample.sequences, ample.context) == (32, 262144)
