"""Draws the README's chart from the figures in docs/performance.md.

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


def draw() -> None:
    lines = (DOCS / "performance.md").read_text().splitlines()
    rows = {line.split("|")[1].strip(): line for line in lines if line.startswith("| ")}
    ratios = [float(re.findall(r"([\d.]+)x", rows[row])[n]) for _, row, n in BARS]
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
    figure = Figure((7, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh([label for label, *_ in BARS], ratios, color="#3563b0"), fmt=" %.1fx")
    axes.axvline(1, color="#999", linestyle="--")
    axes.set(xlabel="times llama.cpp's speed", xlim=(0, max(ratios) * 1.12))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    draw()
