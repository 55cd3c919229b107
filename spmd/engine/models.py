"""Finding the model files of a job. Only rank 0 downloads and repacks."""

import os
from pathlib import Path

import msgspec

from spmd.comm.world import World
from spmd.engine import host
from spmd.engine.settings import ModelSettings
from spmd.io.errors import UserError
from spmd.io.model_file import Manifest
from spmd.io.resolve import resolve


class _Vocabulary(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Tokenizer(msgspec.Struct):
    model: _Vocabulary


def share_manifests(world: World, settings: ModelSettings) -> tuple[Manifest, Manifest | None]:
    """Of the model and of its draft. All ranks call this together."""
    found = None
    with world.together():
        if world.is_root:
            bound = os.sched_getaffinity(0)
            os.sched_setaffinity(0, host.granted_cpus())  # a repack may use the idle ranks' cores
            manifest = _model(settings)
            found = manifest, _draft(settings.draft, manifest) if settings.has_draft_model else None
            os.sched_setaffinity(0, bound)
    return world.share(found)


def draft_quant(name: str) -> str | None:
    """A draft cannot spoil the text, so a checkpoint may as well be made small and quick."""
    return None if Path(name).expanduser().is_file() else "q4"


def _model(settings: ModelSettings) -> Manifest:
    path = resolve(settings.model, settings.quant, settings.tokenizer, settings.rope_theta)
    manifest, is_given = Manifest.read(path), path == Path(settings.model).expanduser()
    if is_given:
        manifest.check_quant(settings.quant)
    return manifest


def _draft(name: str, target: Manifest) -> Manifest:
    try:
        draft = Manifest.read(resolve(name, draft_quant(name)))
    except UserError as error:
        raise UserError(f"--draft is not auto, none, ngram or a model: {error}") from None
    ours, theirs = (
        msgspec.json.decode(each.read_tokenizer(), type=_Tokenizer).model.vocab
        for each in (draft, target)
    )
    # Converters differ in whether special tokens are listed here, so the lists need not be equal.
    if isinstance(ours, dict) and isinstance(theirs, dict):
        is_alike = sum(theirs.get(word) == id for word, id in ours.items()) > 0.95 * len(ours)
    else:
        is_alike = ours == theirs
    if not is_alike:
        raise UserError(f"--draft {name} has another vocabulary; use a model of the same family")
    return draft
