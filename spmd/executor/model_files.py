"""Finding the model files of a job. Only rank 0 downloads and repacks."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from spmd.calibration.choice import choose_calibration
from spmd.config import ModelSettings
from spmd.distributed.world import World
from spmd.errors import UserError
from spmd.io.header import Header
from spmd.io.model_file import Manifest, ModelFile
from spmd.io.resolve import resolve
from spmd.io.sources.hub_names import hub_name
from spmd.topology import host


class _Vocabulary(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Tokenizer(msgspec.Struct):
    model: _Vocabulary


class LocatedModel(NamedTuple):
    manifest: Manifest  # of the file that rank 0 has open
    local: ModelFile | None  # the same content, if this rank found it at the same path

    @property
    def layout(self) -> Manifest:
        """The manifest whose offsets this rank reads at, which another release may have moved."""
        return self.local or self.manifest


def open_models(
    world: World, settings: ModelSettings, check: Callable[[Header], None] | None = None
) -> tuple[LocatedModel, LocatedModel | None]:
    """Returns the model and its draft. All ranks call this together. See `repack` for `check`."""
    opened: list[ModelFile] = []
    with world.together():
        if world.is_root:
            bound = os.sched_getaffinity(0)
            os.sched_setaffinity(0, host.granted_cpus())  # a repack may use the idle ranks' cores
            opened.append(_open_target(settings, check))
            if settings.has_draft_model:
                opened.append(_open_draft(settings.draft, opened[0]))
            os.sched_setaffinity(0, bound)
    manifests = world.share([each.manifest for each in opened], list[Manifest])
    files = opened if world.is_root else [each.open_if_here() for each in manifests]
    model, *draft = map(LocatedModel, manifests, files)
    return model, draft[0] if draft else None


def reference_settings(
    world: World, settings: ModelSettings, name: str, window: int
) -> tuple[ModelSettings, ModelSettings]:
    """Returns the settings of a model and of its reference, with a context that suits both.

    All ranks call this together. It opens both models, so that neither is refused late.
    """
    is_file = world.share(draft_quant(name) is None, bool)
    is_same = name == settings.model
    original = ModelSettings(
        model=name,
        quant=None if is_file else "f16",
        tokenizer=settings.tokenizer if is_same else None,
        rope_theta=settings.rope_theta if is_same else None,
        lora=settings.lora if is_same else None,
        draft="none",
        rank=settings.rank,
        cluster=settings.cluster,
    )
    model, reference = (open_models(world, each)[0].manifest for each in (settings, original))
    with world.together():
        is_alike = not world.is_root or _has_same_vocabulary(model, reference)
        if not is_alike or model.spec.vocabulary != reference.spec.vocabulary:
            raise UserError(f"--reference {name} has another vocabulary; give the model's source")
    context = settings.context or min(window, model.spec.context, reference.spec.context)
    return replace(settings, context=context), replace(original, context=context)


def draft_quant(name: str) -> str | None:
    """Returns the quant that a draft's source is repacked to. A draft cannot change the text."""
    on_hub = hub_name(name)
    is_file = (on_hub.quant or on_hub.path) if on_hub else Path(name).expanduser().is_file()
    return None if is_file else "q4"


def _open_target(settings: ModelSettings, check: Callable[[Header], None] | None) -> ModelFile:
    options = settings.quant, settings.tokenizer, settings.rope_theta, settings.lora
    calibration = choose_calibration(settings.calibrate, settings.imatrix)
    path = resolve(settings.model, *options, calibration, check)
    manifest, is_given = ModelFile.read(path), path == Path(settings.model).expanduser()
    if is_given:
        manifest.check_quant(settings.quant)
    return manifest


def _open_draft(name: str, target: ModelFile) -> ModelFile:
    try:
        draft = ModelFile.read(resolve(name, draft_quant(name)))
    except UserError as error:
        raise UserError(f"--draft is not auto, none, ngram or a model: {error}") from None
    if not _has_same_vocabulary(draft, target):
        raise UserError(f"--draft {name} has another vocabulary; use a model of the same family")
    return draft


def _has_same_vocabulary(*models: Manifest) -> bool:
    ours, theirs = (
        msgspec.json.decode(each.read_tokenizer(), type=_Tokenizer).model.vocab for each in models
    )
    # Converters differ in whether special tokens are listed here, so the lists need not be equal.
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return sum(theirs.get(word) == id for word, id in ours.items()) > 0.95 * len(ours)
    return ours == theirs
