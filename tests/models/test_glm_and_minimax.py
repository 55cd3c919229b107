"""Their published settings. Their logits are in test_families.py, and GLM's head in test_mtp.py."""

import json
from math import prod

import pytest

from spmd.errors import UserError
from spmd.io.sources.checkpoint import read_spec
from spmd.io.sources.opening import open_source
from support import cases

GLM = {"model_type": "glm4_moe", "vocab_size": 151552, "num_attention_heads": 96, "head_dim": 128}
GLM |= {"attention_bias": True, "num_nextn_predict_layers": 1, "rope_theta": 1000000}
AIR = GLM | {"hidden_size": 4096, "num_hidden_layers": 46}
LARGE = GLM | {"hidden_size": 5120, "num_hidden_layers": 92, "intermediate_size": 12288}
LARGE |= {"moe_intermediate_size": 1536, "n_routed_experts": 160, "first_k_dense_replace": 3}
MINIMAX = {"model_type": "minimax_m2", "vocab_size": 200064, "hidden_size": 3072, "rotary_dim": 64}
MINIMAX |= {"num_hidden_layers": 62, "num_attention_heads": 48, "attn_type_list": [1] * 62}


def spec_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_spec(folder)


@pytest.mark.parametrize(("config", "billions"), [(AIR, 106.9), (LARGE, 352.8), (MINIMAX, 228.7)])
def test_published_models_have_their_size_without_the_head(tmp_path, config, billions):
    spec = spec_of(tmp_path, config)
    own = [each for each in spec.tensors() if each.layer != len(spec.layers)]
    count = sum(prod(each.source_shape) * (each.experts or 1) for each in own)
    assert round(count / 1e9, 1) == billions
    assert len(spec.layers[0].attention.layer.rope.frequencies) == 32
    assert bool(spec.mtp) == (config is not MINIMAX)


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (AIR, "scoring_func", "softmax"),
        (AIR, "topk_method", "greedy"),
        (AIR, "moe_layer_freq", 2),
        (MINIMAX, "scoring_func", "softmax"),
        (MINIMAX, "attn_type_list", [0] * 62),
        (MINIMAX, "qk_norm_type", "per_head"),
        (MINIMAX, "shared_intermediate_size", 1536),
        (MINIMAX, "sliding_window", 4096),
    ],
)
def test_an_option_that_we_do_not_compute_is_refused_by_name(tmp_path, config, key, value):
    with pytest.raises(UserError, match=key):
        spec_of(tmp_path, config | {key: value})


def test_a_config_may_turn_off_a_head_whose_tensors_are_there(tmp_path):
    case = cases.all_cases()["glm-4.5"].changed(cases.Change({"num_nextn_predict_layers": 0}))
    assert open_source(str(cases.write(tmp_path / "model", "glm-4.5", case))).spec.mtp is None
