import re

import h5py

from spmd.io.model_file import Manifest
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


def test_only_a_model_of_ours_is_replaced(checkpoint, model_file, tmp_path):
    with h5py.File(out := tmp_path / "out.h5", "w") as file:
        file["measurements"] = [1, 2, 3]
    before = out.read_bytes()
    assert "is not a model that spmd wrote" in jobs.refusal(repack(checkpoint(), out))
    assert out.read_bytes() == before
    out.write_bytes(model_file().read_bytes()[:30_000])  # as after a broken copy
    jobs.run(repack(checkpoint(), out, "--quant", "f16"))
    assert Manifest.read(out).content_id == Manifest.read(model_file()).content_id
