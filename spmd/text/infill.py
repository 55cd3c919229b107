"""Fill-in-the-middle prompts, in the formats that code models are trained on."""

from typing import NamedTuple

from spmd.text.tokenizer import Tokenizer

# The tokens before the prefix, the suffix and the middle.
MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, OLMo 2
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite 3
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    tuple(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")),  # DeepSeek
)
# A model that is tuned for chat may not list these among its stop tokens.
ENDS = "<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<|repo_name|>"


class Infill(NamedTuple):
    markers: tuple[str, ...]
    stop_ids: tuple[int, ...]

    def prompt(self, prefix: str, suffix: str) -> str:
        before_prefix, before_suffix, before_middle = self.markers
        return before_prefix + prefix + before_suffix + suffix + before_middle


def find_infill(tokenizer: Tokenizer) -> Infill | None:
    for markers in MARKERS:
        if None not in map(tokenizer.id_of, markers):
            ends = map(tokenizer.id_of, (*ENDS, *markers))
            return Infill(markers, tuple(id for id in ends if id is not None))
    return None
