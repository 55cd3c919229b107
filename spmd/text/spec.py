"""How a model reads and writes text, apart from its tokenizer.json."""

from spmd.record import Record


class SamplingDefaults(Record, frozen=True):
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()  # are never sampled


class TextSpec(Record, frozen=True):
    chat_template: str | None
    named_tokens: dict[str, str]  # what templates call bos_token, eos_token and so on
    stop_ids: tuple[int, ...]
    sampling: SamplingDefaults
