import re

from support import jobs, tiny
from support.dllama_files import write_m, write_t


def repack(*arguments):
    return jobs.python("-m", "spmd.repack", *arguments)


def test_convert_describe_and_verify_offline(tmp_path):
    source, out = (
        write_m(tmp_path / "model.m", tiny.CONFIGS["qwen3-moe"]),
        tmp_path / "new" / "out.h5",
    )
    flags = ("--tokenizer", write_t(tmp_path / "tokens.t"), "--quant", "q5")
    jobs.run(repack(source, out, *flags), HF_HUB_OFFLINE="1")
    info = jobs.run(repack("--info", out)).stdout
    assert re.search(r"family +qwen3_moe\n", info) and "2 x 3 of 18 experts, 64 wide" in info
    assert "intact" in jobs.run(repack("--verify", out)).stdout
    assert jobs.infer(out, "--prompt", "hi", "--max-tokens", 3)[0]["prompt_token_ids"][:2] == [
        258,
        259,
    ]


def test_a_missing_argument_gives_one_message(checkpoint):
    assert "SOURCE and OUT.h5" in jobs.refusal(repack(checkpoint()))
