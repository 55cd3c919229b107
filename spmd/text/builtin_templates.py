"""The chat formats that a GGUF file may give by name, in place of a template."""

_OTHER_ROLES = (
    "{% for m in messages if m.role not in ('system', 'user', 'assistant') %}"
    "{{ raise_exception('it has no form for the role ' ~ m.role) }}"
    "{% endfor %}"
)
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_MISTRAL = (
    "{% set user_turns = messages | selectattr('role', 'eq', 'user') | list %}"
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ space ~ m.content ~ eos_token }}"
    "{% elif m.role == 'user' %}{{ outer_space }}[INST]{{ space }}"
    "{% if system_turn is not none and m is sameas(user_turns[system_turn]) %}"
    "{% for s in messages if s.role == 'system' %}{{ s.content }}\n\n{% endfor %}"
    "{% endif %}{{ m.content ~ outer_space }}[/INST]"
    "{% elif system_turn is none %}[SYSTEM_PROMPT]{{ space ~ m.content }}[/SYSTEM_PROMPT]"
    "{% endif %}{% endfor %}"
)


def _mistral(space: str, system_turn: int | None, outer_space: str = "") -> str:
    """Versions differ in their spaces, and in which user turn holds the system prompt, if any."""
    values = (space, system_turn, outer_space)
    return f"{{% set space, system_turn, outer_space = {values!r} %}}{_OTHER_ROLES}{_MISTRAL}"


BUILTIN_TEMPLATES = {
    "chatml": _CHATML,
    "llama3": _LLAMA3,
    "mistral-v1": _mistral(" ", system_turn=0, outer_space=" "),
    "mistral-v3": _mistral(" ", system_turn=-1),
    "mistral-v3-tekken": _mistral("", system_turn=-1),
    "mistral-v7": _mistral(" ", system_turn=None),
    "mistral-v7-tekken": _mistral("", system_turn=None),
}
