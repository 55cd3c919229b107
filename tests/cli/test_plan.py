import json
import re

import pytest

from support import jobs, quantized, tiny

SHAPES, HOSTFILES = jobs.HERE.parent / "shapes", jobs.HERE.parents[1] / "hostfiles"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = ("--prompt", "hi", "--max-tokens", 8, "--temperature", 0)


def command(model, *flags, ranks=None):
    return jobs.python("-m", "spmd.plan", "--model", model, *flags, ranks=ranks)


def forecast(model, *flags, ranks=None):
    return json.loads(jobs.run(command(model, "--json", *flags, ranks=ranks), check=False).stdout)


def test_the_table_the_shards_and_the_charts(tmp_path):
    flags = ("--cluster", HOSTFILES / "jetson-8.toml", "--tensors", "--chart", tmp_path / "c.png")
    text = jobs.run(command(SHAPES / "qwen3-8b" / "config.json", *flags)).stdout
    assert re.search(r"7 +jetson7 +0-36 +4 ", text) and "Bottleneck: " in text
    assert re.search(r"layers\.35\.down( +4096x1536){8}\n", text)
    assert len(re.findall(r"^ +\d +#+", text, re.MULTILINE)) == 8
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_a_cluster_file_saved_on_windows_gives_the_same_plan(tmp_path):
    clean = HOSTFILES / "mixed-home.toml"
    saved = "\ufeff" + clean.read_text().replace("100mbit", "100Mbit").replace('G"', ' gb"')
    (tmp_path / "c.toml").write_text(saved, newline="\r\n")
    plans = [forecast(SHAPES / "qwen3-8b", "--cluster", f) for f in (clean, tmp_path / "c.toml")]
    assert plans[0] == plans[1] and plans[0]["fits"]


def test_json_is_printed_also_when_nothing_fits():
    flags = ("--ranks", 1, "--memory", "4G")
    found = forecast(SHAPES / "qwen3-8b", *flags)
    assert not found["fits"] and "2 such hosts" in found["advice"]
    assert "does not fit" in jobs.refusal(command(SHAPES / "qwen3-8b", *flags))


def test_a_plan_says_what_is_rounded_again(tmp_path):
    config, stored, _ = quantized.quantize(quantized.gptq(desc_act=True))
    folder = tiny.write_checkpoint(tmp_path / "model", config, stored)
    found = forecast(folder, "--cluster", HOSTFILES / "mixed-home.toml")
    assert found["quant"] == "partly as stored"
    assert found["rounded_again"] == {"INT4": pytest.approx(0.79, abs=0.005)}


def test_a_start_refuses_what_does_not_fit(model_file):
    start = jobs.python("-m", "spmd.infer", "--model", model_file(SMOLLM2), *SHORT)
    assert "MB short" in jobs.refusal(start, SLURM_MEM_PER_NODE="300")
    assert "Context cut from 8192" in jobs.run(start, SLURM_MEM_PER_NODE="550").stderr


@pytest.mark.parametrize(("ranks", "plan"), [(None, "auto"), (2, "tensor"), (2, "pipeline")])
def test_memory_is_as_forecast_with_the_context_full(model_file, ranks, plan):
    model, flags = model_file(SMOLLM2, "q4"), ("--plan", plan, "--context", 1024)
    prompt = ("--raw", "--ignore-eos", "--prompt", " a" * 1020)
    (real,) = jobs.infer(model, *flags, *prompt, ranks=ranks)
    for ours, own in zip(forecast(model, *flags, ranks=ranks)["ranks"], real["ranks"], strict=True):
        assert ours["weight_bytes"] == own["mapped_bytes"]
        assert 0.97 < ours["memory_bytes"] / own["peak_rss_bytes"] < 1.1


def test_a_saved_plan_runs_as_it_was_made_even_with_rank_0_idle(model_file, tmp_path):
    model, path = model_file("mixtral", "q8_0"), tmp_path / "plan.json"
    flags = ("--ranks", 4, "--shares", "0,3,1,1", "--stages", 2, "--exact", "--save", path)
    planned = forecast(model, *flags)
    path.write_text("\ufeff" + path.read_text(), newline="\r\n")
    (split,), (alone,) = (
        jobs.infer(model, *SHORT, "--plan", path, ranks=4),
        jobs.infer(model, *SHORT),
    )
    assert split["token_ids"] == alone["token_ids"]
    held = [rank["mapped_bytes"] for rank in split["ranks"]]
    assert held == [rank["weight_bytes"] for rank in planned["ranks"]] and held[0] == 0

    assert "is for 4 ranks" in jobs.refusal(command(model, "--ranks", 3, "--plan", path))
    assert "another model" in jobs.refusal(command(model_file(), "--ranks", 4, "--plan", path))
    path.write_text(path.read_text().replace('"first_block": 0', '"first_block": 1'))
    assert "must cover blocks" in jobs.refusal(command(model, "--ranks", 4, "--plan", path))


def test_auto_measures_once_and_says_when_it_leaves_ranks_idle(model_file, fresh_cache):
    start = jobs.python("-m", "spmd.infer", "--model", model_file(), *SHORT, ranks=2)
    first, second = (jobs.run(start, SPMD_CACHE=fresh_cache) for _ in range(2))
    assert "Measuring" in first.stderr and first.stdout == second.stdout
    assert "Rank 1 is left idle" in first.stderr or "Rank 0 is left idle" in first.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--ranks", 2, "--link", "fast"), "not a link speed"),
        (("--ranks", 2, "--memory", "lots"), "not a size"),
        (("--ranks", 2, "--plan", "tensr"), "not auto, tensor, pipeline or a file"),
        (("--ranks", 2, "--stages", 3), "there are 2"),
        (("--ranks", 2, "--save", __file__), "exists and is not a plan"),
        (("--cluster", __file__), "not a valid cluster file"),
    ],
)
def test_mistakes(flags, cause):
    assert cause in jobs.refusal(command(SHAPES / "qwen3-8b", *flags))
