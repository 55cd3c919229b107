"""Sampling defaults and stop tokens, which are chosen the same way for every source."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from spmd.errors import UserError
from spmd.text.spec import SamplingDefaults

Fraction = Annotated[float, Meta(ge=0, le=1)]

# Settings that change which token is chosen and that we lack, with the values that turn them off.
NEUTRAL_SETTINGS: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "typical_p": (1,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "encoder_repetition_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "min_length": (0,),
    "min_new_tokens": (0,),
    "exponential_decay_length_penalty": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "bad_words_ids": ([],),
    "force_words_ids": ([],),
    "constraints": ([],),
    "begin_suppress_tokens": ([],),
    "sequence_bias": ([], {}),
    "stop_strings": ([],),
    "token_healing": (False,),
    "watermarking_config": (),
    # These are llama.cpp's. Its converter copies them from generation_config.json.
    "mirostat": (0,),
    "xtc_probability": (0,),
    "penalty_last_n": (-1,),
    "sequence": ("",),
}
# A file may name only one end token, so the others are known by their text, as in llama.cpp.
TURN_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>"),
    *("<end_of_utterance>", "<EOT>", "▁<EOT>", "_<EOT>", "[EOT]", "<|return|>", "<|call|>"),
    *("<turn|>", "<|tool_response>", "[e~["),
}
FILE_ENDS = {
    *("<|file_sep|>", "<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>", "<REPO>"),
    *("<file_sep>", "<repo_name>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]"),
}


class _Sampling(Struct):
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: int | None = None  # some write -1 for none
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    suppress_tokens: tuple[Annotated[int, Meta(ge=0, le=1 << 21)], ...] | None = None


def sampling_defaults(settings: Mapping[str, Any], fix: str) -> SamplingDefaults:
    """Returns the defaults that a generation config sets. `fix` ends any error's message."""
    for name, neutral in NEUTRAL_SETTINGS.items():
        if settings.get(name) not in (None, *neutral):
            raise UserError(f"the setting {name}={settings[name]!r:.40} is not supported; {fix}")
    penalty = settings.get("penalty_repeat", settings.get("repetition_penalty"))
    given = msgspec.convert({**settings, "repetition_penalty": penalty}, _Sampling)
    if given.do_sample is False:  # the others apply to greedy decoding too
        given = msgspec.structs.replace(given, temperature=0.0, top_k=None, top_p=None, min_p=None)
    defaults = msgspec.structs.asdict(SamplingDefaults())
    changed = (name for name in defaults if getattr(given, name) not in (None, defaults[name]))
    return SamplingDefaults(**{name: getattr(given, name) for name in changed})


def end_token_ids(added_tokens: Mapping[int, str]) -> set[int]:
    """Returns the ids of the added tokens that end a turn or a file.

    Only added tokens count: Qwen has </s> as an ordinary token, and there it is text.
    """
    ends = TURN_ENDS | FILE_ENDS
    if "<|return|>" in added_tokens.values():  # then <|end|> only closes a part of the answer
        ends -= {"<|end|>"}
    if {"<end_of_turn>", "<turn|>"} & {*added_tokens.values()}:  # Gemma adds many HTML tags
        ends -= {"</s>"}
    return {id for id, text in added_tokens.items() if text in ends}
