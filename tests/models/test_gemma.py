"""What test_families.py leaves of Gemma: huge activations, the cap, shared caches and refusals."""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from spmd.calibration.choice import choose_calibration
from spmd.errors import UserError
from spmd.io import mapping
from spmd.io.model_file import Manifest
from spmd.io.outline import outline
from spmd.io.repack import repack
from spmd.io.resolve import resolve
from spmd.io.sources.checkpoint import read_spec
from spmd.io.sources.opening import open_source
from spmd.kernels import ops
from spmd.kernels.backend import MAX_F16, Capacity, Segment, TopKFilter, pages_for
from spmd.kernels.reference import Reference
from spmd.models.families.gemma3 import Gemma3
from spmd.models.families.gemma4 import Gemma4
from spmd.models.family import SourceHints
from spmd.parallel.builder import build_program
from spmd.parallel.config import ParallelConfig
from spmd.parallel.plan import Plan, Stage
from spmd.parallel.plan_file import read_plan, write_plan
from spmd.parallel.shard import Shard
from spmd.planner.cost_model import CostModel
from spmd.planner.search import Planner
from spmd.planner.workload import Workload
from spmd.topology.cluster_file import Machines, build_cluster
from support import backends, cases, jobs, tiny
from support.cases import times
from support.families import gemma3, gemma4
from support.jobs import thorough

SHAPES = Path(__file__).parents[1] / "shapes"
PAGES = pages_for(len(tiny.TOKENS))
BATCH = [Segment(tiny.TOKENS, 0, [range(PAGES)] * 2, len(tiny.TOKENS))]
# The norm after each sublayer undoes these, and a power of two changes no rounding.
TAMED = cases.Change(weights={"v_proj": times(2**-10), "(o|up)_proj": times(2**-5)})


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return cache(lambda name: str(cases.write(folder / name, name)))


def program_and_weights(path):
    manifest = Manifest.read(path)
    shard = Shard.whole(manifest.header)
    return build_program(shard), mapping.map_parts(manifest, shard.parts())


def reference_error(path, name):
    logits = Reference(*program_and_weights(path)).run(BATCH)
    return cases.errors(logits[:, : gemma3.TEXT["vocab_size"]], name).max()


@pytest.fixture(scope="module")
def huge_and_tamed(checkpoint, tmp_path_factory):
    case = gemma3.CASES["gemma3-huge"].changed(TAMED)
    tamed = cases.write(tmp_path_factory.mktemp("tamed") / "model", "gemma3-huge", case)
    return [resolve(str(each), "q8_0") for each in (checkpoint("gemma3-huge"), tamed)]


def test_only_the_huge_model_passes_the_range_of_f16(huge_and_tamed):
    for path, is_huge in zip(huge_and_tamed, (True, False), strict=True):
        reference = Reference(*program_and_weights(path))
        reference.run(BATCH)
        peaks = {each.name: np.abs(values).max() for each, values in reference.buffers.items()}
        rounded = "value", "attended", "inner", "branch"
        assert {name: peaks[name] > MAX_F16 for name in rounded} == dict.fromkeys(rounded, is_huge)


@pytest.mark.parametrize(
    ("device", "cache_type", "cluster"),
    [
        ("cpu", "q8", {"wire": "q8"}),
        thorough("cpu", "f16", {"wire": "f16"}),
        thorough("cpu", "q8", {"exact": True}),  # whose wire is int8
        thorough("opencl", "q8", {"wire": "q8"}),
        thorough("opencl", "f16", {"wire": "f16", "stages": 2}),
    ],
    ids=str,
)
def test_huge_activations_survive_int8_and_each_wire(huge_and_tamed, device, cache_type, cluster):
    if device == "opencl":
        backends.first_device()
    models = [(each, tiny.TOKENS) for each in huge_and_tamed]
    found = jobs.logits(models, ranks=3, device=device, cache_type=cache_type, cluster=cluster)
    np.testing.assert_allclose(*found, atol=1e-5, equal_nan=False)


def test_the_devices_top_k_sees_capped_logits(checkpoint):
    program, weights = program_and_weights(resolve(checkpoint("gemma4-moe"), "f16"))
    capacity = Capacity(len(tiny.TOKENS), (PAGES, PAGES), 1, len(tiny.TOKENS))
    golden = np.load(cases.GOLDEN / "gemma4-moe.npy")[-1]
    with closing(backends.backend_named("opencl").bind(program, weights, capacity)) as bound:
        best = TopKFilter(0, len(golden), 5, 0, 0, 0)
        (found,) = bound.run_filtered([BATCH[0]._replace(outputs=1)], [best])
    np.testing.assert_allclose(np.sort(found.logits)[-5:], np.sort(golden)[-5:], atol=5e-3)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("gemma4-moe", lambda layer: {"has_value_norm": False}),
        ("gemma4-moe", lambda layer: {"scale": layer.head_dim**-0.5}),
        ("gemma4-e", lambda layer: {"kv_layer": 0} if layer.kv_layer == 1 else {}),
    ],
    ids=["the value norm", "unscaled scores", "the last cache of its type"],
)
def test_a_mistake_in_attention_shows(checkpoint, tmp_path, monkeypatch, name, mistake):
    def attention(family, index, right=Gemma4.attention):
        layer = right(family, index)
        return structs.replace(layer, **mistake(layer))

    assert reference_error(resolve(checkpoint(name), "f16"), name) < 5e-3
    monkeypatch.setattr(Gemma4, "attention", attention)
    repack(open_source(checkpoint(name)), tmp_path / "wrong.h5", "f16")
    assert reference_error(tmp_path / "wrong.h5", name) > 5e-2


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_layers_that_fill_no_cache_multiply_only_the_wanted_rows(checkpoint, backend):
    program, weights = program_and_weights(resolve(checkpoint("gemma4-e"), "f16"))
    matmuls = (op for op in program.ops if isinstance(op, ops.Matmul))
    late = {op.x.rows for op in matmuls if op.weight.startswith(("layers.3", "layers.4"))}
    assert late == {ops.Rows.OUTPUTS}
    tokens, golden = tiny.TOKENS, np.load(cases.GOLDEN / "gemma4-e.npy")
    first, second = ([range(n * PAGES, (n + 1) * PAGES)] * 2 for n in (0, 1))
    capacity = Capacity(len(tokens), (2 * PAGES,) * 2, 2, len(tokens))
    with closing(backends.backend_named(backend).bind(program, weights, capacity)) as bound:
        bound.run([Segment(tokens[:60], 0, first, 0)])
        found = bound.run([Segment(tokens[:35], 0, second, 1), Segment(tokens[60:], 60, first, 1)])
        np.testing.assert_allclose(found[:, : golden.shape[1]], golden[[6, -1]], atol=5e-3)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma4-moe", {"plan": "tensor"}),
        ("gemma4-e", {"plan": "tensor", "decode_context_parallel_size": 2}),
        ("gemma4-e", {"plan": "pipeline", "stages": 2, "exact": True}),
    ],
    ids=str,
)
def test_batches_prefixes_preemption_and_drafts_change_no_token(checkpoint, name, options):
    models = (resolve(checkpoint(name), quant) for quant in ("q4", "q4_0"))
    jobs.run(jobs.python(jobs.HERE / "check_engine.py", *models, json.dumps(options), ranks=3))


def test_the_dense_ffn_and_the_experts_share_one_all_reduce():
    header = outline(str(SHAPES / "gemma-4-26b-a4b"), None, None, None)
    program = build_program(Shard(header, Plan.equal_shares(header.spec, 4), 0))
    assert len(program.collectives) == 1 + 2 * len(header.spec.layers)


def test_per_layer_embeddings_are_not_read_at_the_start(checkpoint, monkeypatch):
    manifest, loaded = Manifest.read(resolve(checkpoint("gemma4-e"), "f16")), []
    monkeypatch.setattr(mapping, "_load", lambda *_: loaded.append(part.tensor.name))
    for part in Shard.whole(manifest.header).parts():
        mapping.map_parts(manifest, [part])
    assert manifest.header.layouts.keys() - loaded == {"per_layer_embedding"}


@pytest.mark.parametrize("ranks", [2, 8, 40])
def test_a_pipeline_keeps_each_layer_with_the_cache_that_it_reads(ranks):
    header = outline(str(SHAPES / "gemma-4-e2b"), None, None, None)
    cluster, parallel = (
        build_cluster([Machines(count=ranks, memory="30G")]),
        ParallelConfig(plan="pipeline"),
    )
    plan = Planner(CostModel(header), cluster, parallel, Workload(4096)).choose().forecast.plan
    assert len(plan.stages) == min(ranks, 2 * 13 + 3)
    for rank in plan.ranks:
        program = build_program(Shard(header, plan, rank))
        assert {op.cache for op in program.ops if isinstance(op, ops.Attend)} == {*program.caches}


def test_a_saved_plan_may_not_part_them(tmp_path):
    spec, path = read_spec(SHAPES / "gemma-4-e2b"), tmp_path / "plan.json"
    write_plan(path, Plan((Stage(0, 39, (0,), (1,)), Stage(40, 70, (1,), (1,)))), spec, 2)
    with pytest.raises(UserError, match="before block 40 parts layers that share a KV cache"):
        read_plan(ParallelConfig(plan=str(path)), spec, 2)


def test_calibration_refuses_an_e_size(checkpoint, tmp_path):
    (text := tmp_path / "text").write_text("the cat sees a dog " * 100)
    with pytest.raises(UserError, match="per-layer embeddings"):
        resolve(checkpoint("gemma4-e"), "q4", calibration=choose_calibration(text, None))


def test_experts_may_be_stored_apart_as_quantisers_leave_them(tmp_path):
    def apart(stored):
        for name in [each for each in stored if ".experts." in each]:
            prefix, _, fused = name.rpartition(".")
            roles = fused.split("_")[:-1]
            for expert, matrix in enumerate(stored.pop(name)):
                for role, part in zip(roles, np.split(matrix, len(roles)), strict=True):
                    stored[f"{prefix}.{expert}.{role}_proj.weight"] = part
        return stored

    case = replace(gemma4.CASES["gemma4-moe"], publish=apart)
    path = resolve(str(cases.write(tmp_path / "model", "gemma4-moe", case)), "f16")
    assert reference_error(path, "gemma4-moe") < 5e-3


def test_the_converters_keys_describe_the_same_mixture():
    keys = json.loads((SHAPES / "gemma-4-26b-a4b/gguf.json").read_text())
    values = [f"blk.{n}.attn_v.weight" for n in range(30) if n % 6 != 5]
    hints = SourceHints(None, True, [1.0] * 64 + [np.inf] * 192, values)
    family = Gemma4.from_config(Gemma4.config_from_gguf(keys) | {"vocab_size": 262144}, hints)
    assert family.spec() == read_spec(SHAPES / "gemma-4-26b-a4b")


def test_a_gguf_of_gemma_3_27b_gets_the_scale_that_it_does_not_record():
    keys = {"block_count": 62, "embedding_length": 5376, "attention.head_count": 32}
    keys |= {"attention.key_length": 128, "attention.sliding_window": 1024}
    keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0, "context_length": 131072}
    keys |= {"rope.freq_base": 1e6}
    spec = Gemma3.from_config(Gemma3.config_from_gguf(keys), SourceHints(None, True)).spec()
    assert (spec.layers[0].attention.layer.scale, spec.context) == (168**-0.5, 131072)


def test_the_vision_keys_of_googles_qat_files_are_passed_over():
    text = {"block_count": 34, "attention.sliding_window": 1024, "rope.freq_base": 1e6}
    vision = {"mm.tokens_per_image": 256, "vision.block_count": 27}
    assert Gemma3.config_from_gguf(text | vision) == Gemma3.config_from_gguf(text)
    with pytest.raises(UserError, match="Ollama"):  # whose files do not say how rope is scaled
        Gemma3.config_from_gguf({"block_count": 34} | vision)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (gemma3.CONFIG | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (gemma3.CONFIG | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (
            gemma3.CONFIG
            | {"rope_scaling": {"partial_rotary_factor": 0.5}}
            | {"sliding_window_pattern": 2},
            "partial_rotary",
        ),
        (gemma4.MIXTURE | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (gemma4.MIXTURE | {"attention_bias": True}, "attention_bias"),
        (gemma4.MIXTURE | {"top_k_experts": None}, "top_k_experts"),
        (gemma4.E_SIZE | {"per_layer_config": {"2": {"sliding_window": 4}}}, "sliding_window"),
        (gemma4.E_SIZE | {"num_kv_shared_layers": 3}, "layer 2 has no earlier layer"),
        (gemma4.E_SIZE | {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
    ],
)
def test_what_is_not_computed_is_refused(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        read_spec(tmp_path)
