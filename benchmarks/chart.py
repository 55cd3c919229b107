"""Draws the charts from the figures in docs/performance.md.

python benchmarks/chart.py
"""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# A bar's label, the start of its row, and which of the row's ratios it shows.
BARS = [
    ("prefill", "Q4_0", 0),
    ("decode", "Q4_0", 1),
    ("decode, 4096 tokens deep", "a prompt of 512 at depth 4096", 1),
    ("decode, 8 sequences", "8 sequences", 0),
    ("prefill on 2 hosts, beside RPC", "spmd, tensor", 0),
    ("decode on 2 hosts, beside RPC", "spmd, tensor", 1),
]


def draw_speed() -> None:
    lines = (DOCS / "performance.md").read_text().splitlines()
    rows = {line.split("|")[1].strip(): line for line in lines if line.startswith("| ")}
    ratios = [float(re.findall(r"([\d.]+)x", rows[row])[n]) for _, row, n in BARS]
    figure = Figure((7, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh([label for label, *_ in BARS], ratios, color="#3563b0"), fmt=" %.1fx")
    axes.axvline(1, color="#999", linestyle="--")
    axes.set(xlabel="times llama.cpp's speed", xlim=(0, max(ratios) * 1.12))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


def draw_scaling() -> None:
    pattern = r"^\| Qwen3-8B \| (\d) \| [\d.]+ \| ([\d.]+)x \|"
    rows = re.findall(pattern, (DOCS / "performance.md").read_text(), re.MULTILINE)
    figure = Figure((7, 2.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.bar(
        [hosts for hosts, _ in rows], [float(gain) for _, gain in rows], color="#3563b0"
    )
    axes.bar_label(bars, fmt="%.1fx")
    axes.set(xlabel="hosts on Gigabit Ethernet (emulated)", ylabel="decode, over one host")
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "scaling.svg", metadata={"Date": None})


def draw_divergence() -> None:
    pattern = r"^\| (granite\S+) \| (spmd|llama\.cpp) \| `?(\w+)`? \| (\d+) \| ([\d.]+) \|"
    rows = re.findall(pattern, (DOCS / "performance.md").read_text(), re.MULTILINE)
    models = list(dict.fromkeys(model for model, *_ in rows))
    figure = Figure((8, 3.4), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), sharey=True), models, strict=True):
        for maker, color, side in ("llama.cpp", "#888", 1), ("spmd", "#3563b0", -1):
            own = sorted((int(r[3]), float(r[4]), r[2]) for r in rows if r[:2] == (model, maker))
            sizes, divergences, _ = zip(*own, strict=True)
            axes.plot(sizes, divergences, "o-", color=color, label=maker)
            style = {"ha": "left" if side > 0 else "right", "va": "center", "size": 8, "c": color}
            for *point, name in own:
                axes.annotate(
                    name, point, (5 * side, 4 * side), textcoords="offset points", **style
                )
        axes.set(title=model, xlabel="MB of weights", yscale="log")
        axes.margins(0.17, 0.08)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("KL divergence (lower is better)")
    figure.axes[-1].legend(frameon=False)
    figure.savefig(DOCS / "divergence.svg", metadata={"Date": None})


if __name__ == "__main__":
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    draw_speed()
    draw_scaling()
    draw_divergence()
