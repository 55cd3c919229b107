"""The published models that tests hold to transformers."""

from typing import NamedTuple


class RealModel(NamedTuple):
    repo: str
    prompts: int = 1
    system: str = "You are a helpful assistant."  # some templates' own has today's date in it


REAL_MODELS = {
    "smollm2-135m": RealModel("HuggingFaceTB/SmolLM2-135M-Instruct", prompts=3),
    "granite-3.1-moe": RealModel("ibm-granite/granite-3.1-1b-a400m-instruct", prompts=3),
    "granite-4.0-350m": RealModel("ibm-granite/granite-4.0-350m"),
    "olmo-2-1b": RealModel("allenai/OLMo-2-0425-1B-Instruct"),
    "smollm3-3b": RealModel("HuggingFaceTB/SmolLM3-3B", system="Be helpful. /system_override"),
}
