"""Checks that all ranks were given the same job. Otherwise they would wait for each other."""

from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass

from spmd.config import DRAFT_WORDS
from spmd.distributed.world import JobError, World, printable
from spmd.parallel.config import NAMED_PLANS

# A flag that is not listed here must be the same on every rank.
PER_RANK = {"device", "threads", "kernels"}
ROOT_ONLY = {
    *("model", "quant", "tokenizer", "rope_theta", "lora", "calibrate", "imatrix"),
    *("chat_template", "timeout", "json", "stats"),
    *("prompt", "prompt_file", "output", "part", "text", "windows"),
    *("host", "port", "api_key", "no_api_key", "allow_origin", "queue", "served_model_name"),
    *("tensors", "chart", "save", "prefill", "decode", "depth", "baseline"),
}
# Rank 0 decides these for all, so another rank may leave them at this default.
DECIDED_BY_ROOT = {
    **dict.fromkeys(("context", "cache_tokens", "max_step_tokens", "shares", "stages"), "unset"),
    "decode_context_parallel_size": "unset",
    **dict.fromkeys(("experts", "draft", "mtp_placement", "mtp_vocabulary", "replicas"), "auto"),
}
# Other ranks read these only as the leaders of replicas, which need --input.
REQUEST_DEFAULTS = {"sampling", "system", "raw", "template_arg"}
# Besides these keywords, these flags take a path, which may differ between hosts.
WORDS = {"plan": NAMED_PLANS, "draft": DRAFT_WORDS}


def check_agreement(world: World, command: str, settings: Mapping[str, object]) -> None:
    """All ranks call this together. `settings` has flags, and dataclasses of more flags."""
    ignored = PER_RANK | ROOT_ONLY
    if not dict(_flatten(settings, ignored)).get("input"):
        ignored |= REQUEST_DEFAULTS
    own = {name: _shown(name, value) for name, value in _flatten(settings, ignored)}
    if command.endswith("doctor"):  # there, every rank checks its copy of the model
        own["model"] = _shown("model", settings.get("model"))
    everyone = world.collect((world.label, command, own), tuple[str, str, dict[str, str]])
    (root, root_command, expected), *others = everyone
    for label, other_command, flags in others:
        if other_command != root_command:
            raise JobError(
                f"{root} runs {root_command}, but {label} runs {other_command}; "
                "start the same command on every rank"
            )
        for name, value in flags.items():
            if value not in (expected.get(name, value), DECIDED_BY_ROOT.get(name)):
                flag = name if command == "spmd.LLM" else f"--{name.replace('_', '-')}"
                raise JobError(
                    f"{flag} is {expected[name]:.60} for {root}, but {value:.60} for {label}; "
                    "give every rank the same"
                )


def _flatten(settings: Mapping[str, object], ignored: set[str]) -> Iterator[tuple[str, object]]:
    for name, value in settings.items():
        if not is_dataclass(value):
            if name not in ignored:
                yield name, value
        elif name not in ignored & REQUEST_DEFAULTS:
            yield from _flatten(vars(value), ignored)


def _shown(name: str, value: object) -> str:
    if value is None or isinstance(value, bool):
        return "set" if value else "unset"
    if name in WORDS and str(value).lower() in WORDS[name]:
        return str(value).lower()
    return "a file" if name in WORDS or hasattr(value, "__fspath__") else printable(str(value))
