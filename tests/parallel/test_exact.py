"""`--exact`, and whatever else must not change a single bit."""

import json

import numpy as np
import psutil
import pytest

from support import jobs, tiny
from support.backends import first_device
from support.jobs import thorough

MODELS = [
    ("llama3", "q4"),
    ("qwen3-moe", "q4"),
    ("mixtral", "f16"),
    ("deci-odd", "q8_0"),
    ("olmo2", "q4"),
    ("qwen3.5-moe", "q4"),
]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def cases(model_file):
    return [(model_file(*each), tiny.TOKENS) for each in [*MODELS, (SMOLLM2, "q4")]]


@pytest.fixture(scope="module")
def alone(cases):
    return jobs.logits(cases)


def assert_same_bits(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one.view(np.uint32), other.view(np.uint32))


@pytest.mark.parametrize(
    ("ranks", "cluster"),
    [
        *((2, {}), (3, {}), (5, {"stages": 2})),
        *(thorough(ranks, {}) for ranks in (1, 5, 8)),
        thorough(3, {"collectives": "mpi"}),
    ],
    ids=str,
)
def test_exact_gives_the_bits_of_one_rank(cases, alone, ranks, cluster):
    found = jobs.logits(
        cases, ranks=ranks, cluster=cluster | {"exact": True}, is_heterogeneous=True
    )
    assert_same_bits(found, alone)


@pytest.mark.alone
def test_exact_holds_across_hosts_with_several_ranks(cases, alone):
    with jobs.network([2, 1, 2]) as launch:
        assert_same_bits(jobs.logits(cases, launch, {"exact": True}), alone)


def test_exact_holds_on_opencl_in_any_step(model_file):
    if not first_device().divides_exactly:
        pytest.skip("this device has no --exact")
    models = [model_file(name, "q4") for name in ("qwen3-moe", "qwen3-next")]
    models.append(model_file("deci-odd", "q8_0"))
    whole = jobs.logits([(model, tiny.TOKENS) for model in models], device="opencl")
    shorter = [(model, tiny.TOKENS[:140]) for model in models]
    found = jobs.logits(shorter, ranks=3, cluster={"exact": True}, device="opencl")
    assert_same_bits(found, [logits[:140] for logits in whole])


@pytest.mark.thorough
def test_a_plain_pipeline_is_exact_too(cases, alone):
    assert_same_bits(jobs.logits(cases, ranks=3, cluster={"plan": "pipeline"}), alone)


@pytest.mark.thorough
def test_a_rounded_wire_gives_a_row_the_same_bits_in_any_step(model_file):
    """The last rows of the shorter case are decoded alone, and in the longer one prefilled."""
    cases = [(model_file("qwen3-moe", "q4"), tiny.TOKENS[:length]) for length in (150, 100)]
    longer, shorter = jobs.logits(cases, ranks=3, cluster={"wire": "q8"})
    assert_same_bits([longer[:100]], [shorter])


@pytest.mark.thorough
def test_every_sampler_gives_the_same_text_on_any_split(model_file):
    model, short = model_file("llama3", "q4"), ("--prompt", "hi", "--max-tokens", 40, "--seed", 1)
    for sampler in (("--top-p", 0.8), ("--top-k", 30, "--top-p", 0.9, "--min-p", 0.1)):
        splits = [((), None), (("--exact",), 7), (("--exact", "--stages", 2), 4)]
        answers = [jobs.infer(model, *short, *sampler, *how, ranks=n)[0] for how, n in splits]
        assert len({tuple(answer["token_ids"]) for answer in answers}) == 1


@pytest.mark.parametrize(("flags", "most"), [((), 0.34), (("--exact",), 0.37)])
def test_a_rank_touches_little_more_than_its_share(model_file, flags, most):
    model = model_file(SMOLLM2)
    flags = ("--model", model, "--plan", "tensor", "--json", "--max-tokens", 4, *flags)
    with jobs.started(jobs.python("-m", "spmd.infer", *flags, ranks=3)) as job:
        print("hello", file=job.stdin, flush=True)
        json.loads(job.stdout.readline())
        touched = [
            sum(region.rss for region in rank.memory_maps() if region.path == str(model))
            for rank in psutil.Process(job.pid).children()
        ]
        job.communicate()
    assert len(touched) == 3
    assert all(0.3 < size / model.stat().st_size < most for size in touched), touched
