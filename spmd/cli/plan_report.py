"""What `spmd.plan` prints, draws and saves."""

import json
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from spmd.cli.chart import draw_chart, print_chart
from spmd.cli.display import describe_layers, print_table, say
from spmd.kernels import ops
from spmd.parallel.builder import build_program
from spmd.parallel.plan_file import write_plan
from spmd.parallel.shard import Shard
from spmd.planner import advice
from spmd.planner.search import PlanChoice, Planner

COLUMNS = (
    "rank,host,layers,heads,experts,weight MB,KV MB,state MB,all MB,compute ms,sync ms,sent kB"
)


@dataclass(frozen=True)
class PlanReport:
    planner: Planner
    choice: PlanChoice

    def show(self, as_json: bool, with_tensors: bool) -> None:
        ranks = [self._rank(rank, with_tensors) for rank in range(len(self.planner.cluster.ranks))]
        if as_json:
            print(json.dumps(self._summary() | {"ranks": ranks}), flush=True)
            return
        forecast, quant = self.choice.forecast, self.planner.header.describe_quant()
        print(f"{forecast.plan.describe()}; {quant}, context {self.choice.context}\n")
        rows = [_cells(number, rank) for number, rank in enumerate(ranks)]
        columns = [c for c in COLUMNS.split(",") if c != "state MB" or self.planner.is_recurrent]
        print_table(columns, ([row[name] for name in columns] for row in rows), sys.stdout)
        if with_tensors:
            print()
            names = dict.fromkeys(name for rank in ranks for name in rank["tensors"])
            shapes = (
                [name, *("x".join(map(str, rank["tensors"].get(name, "-"))) for rank in ranks)]
                for name in names
            )
            print_table(["tensor", *(f"rank {n}" for n in range(len(ranks)))], shapes, sys.stdout)
        if self.choice.fits:
            rates = f"decode {1 / forecast.decode_s:.1f}, prefill {1 / forecast.prefill_s:.1f}"
            print(f"\nForecast tokens/s: {rates}.\nBottleneck: {advice.bottleneck(self.choice)}")
            if mtp := forecast.mtp:
                print(
                    f"MTP head: {mtp.plan.describe(forecast.plan)}, with {mtp.draft_s * 1e3:.1f} "
                    f"ms and {mtp.syncs} collectives for a draft token. Decode is without drafts."
                )
            for line in self._advice:
                print(line)
        if len(self._scaling) > 1:
            print_chart(self._scaling, len(forecast.plan.ranks) * self.choice.fits)
        sys.stdout.flush()

    def draw(self, path: Path) -> None:
        draw_chart(self._scaling, path)
        say(f"Wrote {path}.")

    def save(self, path: Path) -> None:
        ranks = len(self.planner.cluster.ranks)
        write_plan(path, self.choice.forecast.plan, self.planner.header.spec, ranks)
        say(f"Wrote {path}; run it with --plan {path}.")

    @property
    def refusal(self) -> str:
        return advice.refusal(self.choice, self._advice)

    @cached_property
    def _advice(self) -> list[str]:
        advise = advice.remarks if self.choice.fits else advice.remedies
        return list(advise(self.planner, self.choice))

    @cached_property
    def _scaling(self) -> dict[int, PlanChoice | None]:
        return self.planner.by_rank_count()

    def _summary(self) -> dict[str, Any]:
        forecast = self.choice.forecast
        return {
            "fits": self.choice.fits,
            "plan": forecast.plan.describe(),
            "quant": self.planner.header.quant,
            "rounded_again": self.planner.header.rounded_shares(),
            "context": self.choice.context,
            "decode_tok_s": 1 / forecast.decode_s,
            "prefill_tok_s": 1 / forecast.prefill_s,
            "mtp": forecast.mtp and forecast.mtp.plan.describe(forecast.plan),
            "draft_ms": forecast.mtp and forecast.mtp.draft_s * 1e3,
            "bottleneck": advice.bottleneck(self.choice),
            "advice": " ".join(self._advice),
        }

    def _rank(self, rank: int, with_tensors: bool) -> dict[str, Any]:
        (forecast, context), cluster = self.choice, self.planner.cluster
        header, figures = self.planner.header, forecast.ranks
        shard = Shard(header, forecast.plan, rank) if rank in forecast.plan.ranks else None
        program = build_program(shard).ops if shard else ()
        stores = (op for op in program if isinstance(op, ops.RopeStore))
        heads = [op.queries.width // op.cache.head_width for op in stores]
        experts = [len(op.experts.held) for op in program if isinstance(op, ops.ExpertGatedMatmul)]
        found = {
            "host": cluster.hosts[cluster.ranks[rank].host].name,
            "layers": shard.layers if shard else (0, 0),
            "heads": max(heads, default=0),
            "experts": max(experts, default=0),
            "weight_bytes": int(figures.weight_bytes[rank]),
            "kv_bytes": int(forecast.kv_bytes(context)[rank]),
            "state_bytes": int(forecast.state_bytes(context)[rank]),
            "memory_bytes": int(forecast.memory(context)[rank]),
            "compute_ms": figures.compute_s[rank] * 1e3,
            "sync_ms": figures.sync_s[rank] * 1e3,
            "sent_bytes": int(figures.sent_bytes[rank]),
            "recv_bytes": int(figures.recv_bytes[rank]),
        }
        if with_tensors:
            of_head = forecast.mtp.plan.parts(shard) if shard and forecast.mtp else None
            parts = shard.parts() if shard else []
            parts += of_head.joined + of_head.apart if of_head else []
            found["tensors"] = {part.tensor.name: part.shape for part in parts}
        return found


def _cells(number: int, rank: dict[str, Any]) -> dict[str, object]:
    layers = describe_layers(rank["layers"])
    sizes = (round(rank[f"{name}_bytes"] / 1e6) for name in ("weight", "kv", "state", "memory"))
    times = (f"{rank[name]:.2f}" for name in ("compute_ms", "sync_ms"))
    counts = rank["heads"], rank["experts"] or "-"
    cells = number, rank["host"], layers, *counts, *sizes, *times, round(rank["sent_bytes"] / 1e3)
    return dict(zip(COLUMNS.split(","), cells, strict=True))
