"""Forecast tokens per second against the number of ranks."""

import math
from pathlib import Path

from spmd.errors import UserError
from spmd.io.output_file import check_replaceable, writing_to
from spmd.planner.search import PlanChoice

BAR = 40
PICTURES = (".png", ".svg", ".pdf")
TITLE = "Forecast, where the model fits"  # in the metadata too, where it marks a chart as ours


def print_chart(scaling: dict[int, PlanChoice | None], chosen: int) -> None:
    rates = {n: 1 / each.forecast.decode_s for n, each in scaling.items() if each}
    print("\nranks  forecast decode tokens/s")
    for count, choice in scaling.items():
        line = "does not fit"
        if choice:
            bar = "#" * round(BAR * rates[count] / max(rates.values()))
            stages = len(choice.forecast.plan.stages)
            kind = "tensor" if stages == 1 else f"{stages} stages"
            line = f"{bar:{BAR}} {rates[count]:6.1f}  {kind}, context {choice.context}"
        print(f"{count:5}  {line}{'  <-' * (count == chosen)}")


def draw_chart(scaling: dict[int, PlanChoice | None], path: Path) -> None:
    if path.suffix.lower() not in PICTURES:
        raise UserError(f"--chart {path} must end in one of {', '.join(PICTURES)}")
    check_replaceable(path, TITLE.encode(), "chart")
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    figure = Figure((9, 3.6), layout="constrained")
    figure.suptitle(TITLE)
    for axes, phase in zip(figure.subplots(1, 2), ("decode", "prefill"), strict=True):
        rates = [1 / getattr(c.forecast, f"{phase}_s") if c else math.nan for c in scaling.values()]
        axes.plot(list(scaling), rates, marker="o")
        axes.set(xlabel="ranks", ylabel=f"{phase} tokens/s", xlim=(0.5, max(scaling) + 0.5))
        axes.set_ylim(0, 1.1 * max((rate for rate in rates if rate > 0), default=1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    with writing_to(path):
        figure.savefig(path, dpi=120, metadata={"Title": TITLE})
