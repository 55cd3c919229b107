"""What a model's files say is followed or refused, and a checkpoint agrees with its GGUF."""

import json

import msgspec
import pytest
import tokenizers

from spmd.errors import UserError
from spmd.io.model_file import Manifest
from spmd.io.resolve import resolve
from spmd.io.sources.gguf_text import gguf_text
from spmd.io.sources.opening import open_source, open_text
from spmd.text.spec import SamplingDefaults
from spmd.text.template import ChatTemplate
from spmd.text.tokenizer import Tokenizer
from support import jobs, tiny
from support.dllama_files import write_m, write_t
from support.gguf_files import text_keys, write_gguf

PIECES = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "▁", "H", "i", "▁H", "▁Hi"]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": PIECES,
    "tokenizer.ggml.scores": [0.0] * 8 + [-1.0, -2.0],
    "tokenizer.ggml.token_type": [2, 3, 3, 3, 3, 1, 1, 1, 1, 1],
    "tokenizer.ggml.bos_token_id": 1,
}
WITHOUT_INST = SENTENCEPIECE | {"tokenizer.ggml.tokens": [*PIECES[:3], "<a>", "<b>", *PIECES[5:]]}
LONG = tiny.BASE | {"max_position_embeddings": 32768}


@pytest.fixture
def folder(tmp_path):
    return tiny.write_checkpoint(tmp_path / "model")


def update(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def opened(path):
    return open_source(str(path))


def encode(text, string):
    return Tokenizer(text.tokenizer_json).encode(string)


@pytest.mark.parametrize(
    ("key", "value"), [("attn_factor", 0.878249), ("attention_factor", 1.13863)]
)
def test_yarn_has_one_gain_from_a_checkpoint_and_its_gguf(tmp_path, key, value):
    config = tiny.CONFIGS["qwen2-yarn"] | {"rope_scaling": tiny.YARN | {key: value}}
    changes = {"qwen2.rope.scaling.yarn_attn_factor": value}
    for path in (
        tiny.write_checkpoint(tmp_path / "model", config),
        write_gguf(tmp_path / "m.gguf", config, changes=changes),
    ):
        rope = opened(path).spec.layers[0].attention.layer.rope
        assert rope.gain == pytest.approx(1.13863, rel=1e-5)


@pytest.mark.parametrize(
    ("pattern", "expected"), [(None, [True, True, True, False]), ([True, False] * 2,) * 2]
)
def test_a_gguf_of_smollm3_says_which_layers_have_rope(tmp_path, pattern, expected):
    changes = {"smollm3.attention.rope_pattern": pattern}
    spec = opened(write_gguf(tmp_path / "m.gguf", tiny.CONFIGS["smollm3"], changes=changes)).spec
    assert [bool(each.attention.layer.rope) for each in spec.layers] == expected


def test_a_yarn_attn_factor_with_two_meanings_is_refused(tmp_path):
    changes = {"qwen2.rope.scaling.yarn_attn_factor": 1.5}
    with pytest.raises(UserError, match=r"yarn_attn_factor=1\.5.*checkpoint"):
        opened(write_gguf(tmp_path / "m.gguf", tiny.CONFIGS["qwen2-yarn"], changes=changes))


def test_keys_that_change_nothing_are_accepted(tmp_path):
    keys = {"vocab_size": 300, "expert_count": 0, "expert_used_count": 0, "rope.scale_linear": 1.0}
    keys |= {"rope.scaling.finetuned": False, "tensor_data_layout": "Meta AI original pth"}
    changes = {f"llama.{key}": value for key, value in keys.items()}
    changes |= {"tokenizer.ggml.padding_token_id": 2**32 - 1, "tokenizer.ggml.clean_spaces": True}
    plain = opened(write_gguf(tmp_path / "plain.gguf"))
    changed = opened(write_gguf(tmp_path / "changed.gguf", changes=changes))
    assert (changed.spec, changed.text) == (plain.spec, plain.text)


@pytest.mark.parametrize("family", ["mistral", "ministral"])
def test_ministrals_layer_types_choose_the_layers_that_slide(folder, family):
    kinds = ["full_attention", "sliding_attention"]
    update(folder / "config.json", model_type=family, sliding_window=20, layer_types=kinds)
    assert [layer.attention.layer.window for layer in opened(folder).spec.layers] == [None, 20]


def test_the_original_length_may_stand_outside_the_rope_scaling(folder):
    update(folder / "config.json", rope_scaling=tiny.YARN)
    expected = opened(folder).spec
    update(folder / "config.json", original_max_position_embeddings=64)
    update(folder / "config.json", rope_scaling={"rope_type": "yarn", "factor": 4.0})
    assert opened(folder).spec == expected


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        ("config", {"rope_parameters": {"full_attention": tiny.YARN}}, "full_attention"),
        ("config", {"rope_scaling": tiny.YARN | {"extrapolation_factor": 0}}, "extrapolation"),
        ("config", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("config", {"model_type": "granitemoehybrid"}, "Mamba layers or experts"),
        ("config", {"model_type": "mistral3", "text_config": {"model_type": "x"}}, "type 'x'"),
        ("config", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("generation_config", {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size=3.*remove"),
        ("generation_config", {"begin_suppress_tokens": [3]}, "begin_suppress_tokens"),
        ("tokenizer_config", {"split_special_tokens": True}, "split_special_tokens"),
        ("tokenizer_config", {"added_tokens_decoder": {7: {"content": "<x>"}}}, "'<x>' the id 7"),
        (
            "tokenizer_config",
            {"add_prefix_space": True, "tokenizer_class": "GPT2Tokenizer"},
            "add_prefix_space",
        ),
        ("adapter_config", {"peft_type": "LORA"}, "LoRA adapter.*--lora"),
    ],
)
def test_a_checkpoints_key_that_we_cannot_follow_is_refused(folder, file, keys, message):
    update(folder / f"{file}.json", **keys)
    with pytest.raises(UserError, match=rf"{file}\.json.*{message}"):
        opened(folder)


def test_whole_weights_win_over_an_index_left_behind(folder):
    update(folder / "model.safetensors.index.json", weight_map={"a": "gone.safetensors"})
    assert opened(folder).tensors["embedding"][0].stored.path.name == "model.safetensors"


def test_sampling_defaults_are_the_same_from_every_source(folder, tmp_path):
    expected = SamplingDefaults(0.6, 20, 0.95, 0.0, 1.05, (5, 6))
    update(folder / "generation_config.json", **msgspec.structs.asdict(expected), num_beams=1)
    keys = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.05}
    changes = {f"general.sampling.{key}": value for key, value in keys.items()}
    changes["tokenizer.ggml.suppress_tokens"] = [5, 6]
    path = write_gguf(tmp_path / "m.gguf", changes=changes)
    with_t_file = open_source(str(path), str(write_t(tmp_path / "t.t")))
    for source in (opened(folder), opened(path), with_t_file):
        assert source.text.spec.sampling == expected


def test_a_greedy_model_keeps_its_penalty(folder):
    update(folder / "generation_config.json", do_sample=False, repetition_penalty=1.1)
    assert opened(folder).text.spec.sampling == SamplingDefaults(0.0, repetition_penalty=1.1)


def test_code_models_stop_at_file_separators(folder):
    added = ["<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<tool_call>"]
    decoder = {259 + n: {"content": each, "special": False} for n, each in enumerate(added)}
    update(folder / "tokenizer_config.json", added_tokens_decoder=decoder)
    keys = text_keys(260)
    keys["tokenizer.ggml.tokens"][259:259] = added
    keys["tokenizer.ggml.tokens"].append("</s>")  # as in Qwen, an ordinary token
    keys["tokenizer.ggml.token_type"][259:] = [3, 3, 3, 3, 4, 1, 1]
    for text in (opened(folder).text, gguf_text(keys)):
        assert text.spec.stop_ids == (256, 258, 260, 261, 262)
        assert encode(text, "".join(added)) == [259, 260, 261, 262, 263]
        assert Tokenizer(text.tokenizer_json).decode(range(259, 264)) == "<tool_call>"


@pytest.mark.parametrize(
    ("keys", "string", "expected"),
    [
        (SENTENCEPIECE, "[INST] Hi[/INST]", [3, 9, 4]),
        (SENTENCEPIECE, "Hi[INST]Hi", [9, 3, 6, 7]),
        (WITHOUT_INST, "<s>Hi</s> Hi", [9, 2, 5, 9]),  # Llama 2
        (WITHOUT_INST | {"tokenizer.chat_template": "{{ ' [INST] ' }}"}, "<s> Hi", [9]),
        (WITHOUT_INST | {"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "<s>Hi", [6, 7]),
        (SENTENCEPIECE | {"tokenizer.ggml.metaspace.prepend_scheme": "always"}, "<s>Hi", [9]),
        (SENTENCEPIECE | {"tokenizer.ggml.add_space_prefix": False}, "Hi", [6, 7]),
    ],
)
def test_sentencepiece_adds_spaces_where_the_models_own_tokenizer_does(keys, string, expected):
    assert encode(gguf_text(keys), string) == [1, *expected]


@pytest.mark.parametrize("keys", [SENTENCEPIECE, WITHOUT_INST])
def test_a_tokenizer_config_may_turn_the_first_space_off(tmp_path, keys):
    (tmp_path / "tokenizer.json").write_text(gguf_text(keys).tokenizer_json)
    for wanted, expected in ((True, [1, 9]), (False, [1, 6, 7])):
        update(tmp_path / "tokenizer_config.json", add_prefix_space=wanted)
        assert encode(open_text(str(tmp_path)), "Hi") == expected


def test_add_bos_token_counts_where_the_tokenizer_is_silent(folder):
    update(folder / "tokenizer_config.json", add_bos_token=True, bos_token="<|endoftext|>")
    assert encode(opened(folder).text, "") == [256]


def test_fix_mistral_regex_gives_tekkens_splitting(folder):
    keys = text_keys(260) | {"tokenizer.ggml.pre": "qwen2"}
    (folder / "tokenizer.json").write_text(gguf_text(keys).tokenizer_json)
    update(folder / "config.json", model_type="mistral")
    update(folder / "tokenizer_config.json", fix_mistral_regex=True)
    splitter = tokenizers.Tokenizer.from_str(opened(folder).text.tokenizer_json).pre_tokenizer
    assert [word for word, _ in splitter.pre_tokenize_str("aB")] == ["a", "B"]


def test_granites_gguf_splits_digits_as_its_checkpoint_does():
    keys = text_keys(260) | {"tokenizer.ggml.pre": "refact", "granite.context_length": 131072}
    splitter = tokenizers.Tokenizer.from_str(gguf_text(keys).tokenizer_json).pre_tokenizer
    expected = tiny.byte_tokenizer().pre_tokenizer.pre_tokenize_str("a  42")
    assert splitter.pre_tokenize_str("a  42") == expected


def test_templates_see_every_named_token(folder):
    named = {"sep_token": "<|endoftext|>", "extra_special_tokens": {"turn_token": "<|im_start|>"}}
    update(folder / "tokenizer_config.json", **named)
    template = ChatTemplate(
        "{{ sep_token }}{{ turn_token }}", opened(folder).text.spec.named_tokens
    )
    assert template.render([], {}) == "<|endoftext|><|im_start|>"


@pytest.mark.parametrize("place", ["tokenizer_config", "chat_template", "folder", "gguf"])
def test_a_request_with_tools_gets_the_tool_use_template(folder, tmp_path, place):
    default, tool_use, path = "\n{{ 'plain' }}\n\n", "{{ tools[0] }} \n", folder
    if place == "gguf":
        keys = {"tokenizer.chat_template": default, "tokenizer.chat_template.tool_use": tool_use}
        path = write_gguf(tmp_path / "m.gguf", changes=keys)
    elif place == "folder":
        (folder / "chat_template.jinja").write_text(default)
        (folder / "additional_chat_templates").mkdir()
        resolve(str(folder), "f16")  # a template that comes later must renew this
        (folder / "additional_chat_templates/tool_use.jinja").write_text(tool_use)
    else:
        named = {"default": default, "tool_use": tool_use}
        listed = [{"name": name, "template": each} for name, each in named.items()]
        update(folder / f"{place}.json", chat_template=listed)
    template = ChatTemplate(Manifest.read(resolve(str(path), "f16")).header.text.chat_template, {})
    assert (template.render([], {}), template.render([], {"tools": ["f"]})) == ("\nplain\n", "f ")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 4096),  # Mistral-7B-v0.1
        ({"rope_theta": 1e6}, 32768),  # v0.2 and v0.3
        ({"rope_theta": 1e8, "max_position_embeddings": 131072}, 32768),  # Ministral-8B
        ({"max_position_embeddings": 2048}, 2048),
    ],
)
def test_the_default_context_stays_within_a_window_that_may_be_lost(tmp_path, changes, expected):
    config, tokens = LONG | changes, str(write_t(tmp_path / "t.t"))
    for path in (write_gguf(tmp_path / "m.gguf", config), write_m(tmp_path / "m.m", config)):
        spec = open_source(str(path), tokens).spec
        assert (spec.default_context, spec.context) == (expected, config["max_position_embeddings"])


def test_a_job_holds_to_that_context_unless_asked_for_more(tmp_path):
    path, flags = write_gguf(tmp_path / "m.gguf", LONG), ("--raw", "--prompt", "a" * 4100)
    command = jobs.python("-m", "spmd.infer", "--model", path, "--device", "cpu", *flags)
    assert "context length is 4096 tokens" in jobs.run(command, check=False).stderr
    (answer,) = jobs.infer(path, *flags, "--context", "4200", "--max-tokens", "1")
    assert len(answer["prompt_token_ids"]) == 4100
