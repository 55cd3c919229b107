"""A chat and a tool round trip, in the form that transformers' documentation gives them."""

import hashlib
import re

TEMPLATES = (
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
    "GLM-4.6",
    "GLM-4.7-Flash",
    "MiniMax-M2",
    "deepseek-ai-DeepSeek-V3.1",
    "moonshotai-Kimi-K2",
)
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>", "reasoning_effort": "low"}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": PARAMETERS}
CALL_ID = "functions.weather:0"
CALL = {"name": "weather", "arguments": {"city": "Zürich", "days": 2}}
START = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Will it rain?"}]
CHAT = [*START, {"role": "assistant", "content": "Where?"}, {"role": "user", "content": "Zürich"}]
ROUND_TRIP = [
    *START,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": CALL_ID, "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": CALL_ID, "content": '{"rain": true}'},
]
CHATS = {
    "chat": (CHAT, []),
    "round trip": (ROUND_TRIP, [{"type": "function", "function": FUNCTION}]),
}


def digest(prompt):
    """Of a prompt without today's date. The templates' own text is not ours to keep."""
    return hashlib.sha256(re.sub(r"\d{4}-\d\d-\d\d", "", prompt).encode()).hexdigest()[:16]
