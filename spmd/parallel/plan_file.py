"""Saved plans. docs/planning.md is their specification."""

import math
from pathlib import Path
from typing import Literal

import msgspec

from spmd.errors import UserError, reading
from spmd.io.output_file import json_mark, replace_own_file
from spmd.models.spec import ModelSpec
from spmd.parallel.config import ParallelConfig
from spmd.parallel.plan import Plan
from spmd.record import Record

VERSION = 1


class _Shape(Record, frozen=True):
    family: str
    layers: int
    hidden: int
    vocabulary: int

    @classmethod
    def of(cls, spec: ModelSpec) -> "_Shape":
        return cls(spec.family, len(spec.layers), spec.hidden, spec.vocabulary)


class _Opening(msgspec.Struct):
    format: Literal["spmd-plan"]
    version: int


class _Saved(_Opening, forbid_unknown_fields=True):
    model: _Shape
    ranks: int
    plan: Plan


def write_plan(path: Path, plan: Plan, spec: ModelSpec, ranks: int) -> None:
    saved = msgspec.to_builtins(_Saved("spmd-plan", VERSION, _Shape.of(spec), ranks, plan))
    if plan.decode_context_parallel_size == 1:  # older versions refuse a field that they lack
        del saved["plan"]["decode_context_parallel_size"]
    content = msgspec.json.format(msgspec.json.encode(saved)) + b"\n"
    replace_own_file(path, content, json_mark("spmd-plan"), "plan")


def read_plan(parallel: ParallelConfig, spec: ModelSpec, ranks: int) -> Plan:
    path = parallel.plan_file
    assert path
    with reading(path, "plan (save one with spmd.plan --save)", msgspec.DecodeError):
        text = path.read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Opening).version) != VERSION:
            raise UserError(f"{path} has format version {version}; upgrade spmd to read it")
        saved = msgspec.json.decode(text, type=_Saved)
        if saved.model != _Shape.of(spec):
            shape = (
                f"{saved.model.family} of {saved.model.layers} layers, {saved.model.hidden} wide"
            )
            raise UserError(f"{path} is for another model ({shape}); plan again")
        if saved.ranks != ranks:
            raise UserError(f"{path} is for {saved.ranks} ranks, and there are {ranks}; plan again")
        plan = msgspec.structs.replace(saved.plan, exact=saved.plan.exact or parallel.exact)
        _check(plan, spec, ranks)
        if plan.exact and parallel.wire in ("f16", "q8"):
            raise UserError(f"{path} is an exact plan, so it cannot have --wire {parallel.wire}")
    return plan


def _check(plan: Plan, spec: ModelSpec, ranks: int) -> None:
    starts = [0, *(stage.last_sublayer + 1 for stage in plan.stages)]
    ends = [*(stage.first_sublayer for stage in plan.stages), spec.sublayer_count]
    if starts != ends or starts != sorted(set(starts)):
        raise ValueError(
            f"its stages must cover blocks 0 to {spec.sublayer_count - 1}, once and in order"
        )
    if parted := {stage.first_sublayer for stage in plan.stages} - spec.cuts:
        raise ValueError(f"a cut before block {min(parted)} parts layers that share a KV cache")
    if len(set(plan.ranks) & set(range(ranks))) != len(plan.ranks):
        raise ValueError(f"each of ranks 0 to {ranks - 1} may be in one stage at most")
    for stage in plan.stages:
        are_sound = min(stage.shares, default=0) > 0 and math.isfinite(1e9 * sum(stage.shares))
        if len(stage.shares) != len(stage.ranks) or not are_sound:
            raise ValueError("each rank of a stage needs a share above zero")
    if plan.exact and plan.whole_experts:
        raise ValueError("it splits by whole experts, which cannot be exact")
    if not 1 <= plan.decode_context_parallel_size <= ranks:
        raise ValueError(f"its decode_context_parallel_size must be from 1 to {ranks}")
    if plan.exact and plan.decode_context_parallel_size > 1:
        raise ValueError("it splits the KV cache by position, which cannot be exact")
