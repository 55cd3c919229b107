"""What belongs to a layer may differ from one layer to the next."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from msgspec import structs

from spmd.io.repack import repack
from spmd.io.sources.opening import open_source
from spmd.models.families.registry import gguf_families
from spmd.models.family import Family, SourceHints
from spmd.models.rope import RopeScaling
from spmd.planner.op_costs import price
from support import jobs, tiny

FIRST = tiny.BASE | {"model_type": "mistral", "sliding_window": 20, "rope_theta": 100.0}
SECOND = tiny.CONFIGS["olmo2"] | {"hidden_act": "gelu_pytorch_tanh", "num_key_value_heads": 3}


def silenced(config, layer):
    """Weights with which one layer adds nothing to the residual."""
    found = tiny.weights(config)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        found[f"model.layers.{layer}.{name}.weight"] *= 0
    return found


@pytest.mark.parametrize(("ranks", "device"), [(3, "cpu"), jobs.thorough(2, "opencl")])
@pytest.mark.parametrize("working", [0, 1])
def test_layers_of_two_families_keep_their_own_settings(tmp_path, working, ranks, device):
    """Rope, head sizes, window, activation and norms all differ. One layer works at a time."""
    sources = [
        open_source(
            str(tiny.write_checkpoint(tmp_path / str(n), each, silenced(each, 1 - working)))
        )
        for n, each in enumerate((FIRST, SECOND))
    ]
    layers = tuple(source.spec.layers[n] for n, source in enumerate(sources))
    second = {name: each for name, each in sources[1].tensors.items() if "layers.1" in name}
    spec = structs.replace(sources[0].spec, layers=layers)
    mixed = replace(sources[0], spec=spec, tensors=sources[0].tensors | second)
    for name, source in (("mixed", mixed), ("plain", sources[working])):
        repack(source, tmp_path / f"{name}.h5", "f16")
    cases = [(tmp_path / f"{name}.h5", tiny.TOKENS) for name in ("mixed", "plain")]
    found, expected = jobs.logits(cases, ranks=ranks, device=device)
    np.testing.assert_array_equal(found, expected)


def test_a_family_may_give_each_layer_its_own_rope_and_head_size():
    class Alternating(Family, kw_only=True):
        model_type = "alternating"

        def head_size(self, index):
            return 32 << index

        def rope(self, index):
            return super().rope(index) if index else self.make_rope(index, 100.0, RopeScaling())

    spec = Alternating.from_config(tiny.BASE | {"rope_scaling": tiny.YARN}, SourceHints()).spec()
    plain, yarn = (each.attention.layer for each in spec.layers)
    assert (len(plain.rope.frequencies), plain.rope.gain, plain.scale) == (16, 1, 32**-0.5)
    assert (len(yarn.rope.frequencies), yarn.scale) == (32, 64**-0.5)
    assert yarn.rope.gain == pytest.approx(1.13863, rel=1e-5)


def test_families_that_share_a_gguf_architecture_say_which_files_are_theirs():
    seen = set()
    for family in gguf_families():
        assert family.gguf_architecture not in seen or "claims_gguf" in vars(family), family
        seen.add(family.gguf_architecture)


def test_an_op_with_no_price_is_an_error():
    @dataclass
    class Unpriced:
        pass

    with pytest.raises(AssertionError, match="Unpriced"):
        price(Unpriced(), {})
