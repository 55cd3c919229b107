"""What a name means, which needs no Hub."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.errors import UserError
from spmd.io.sources.gguf_choice import choose_gguf
from spmd.io.sources.hub_names import HubName, hub_name

SITE = "https://huggingface.co"
FILES = [
    "BF16/M-BF16-00001-of-00002.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "M-Q2_K.gguf",
    "M-Q2_K_L.gguf",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M.i1-IQ4_XS.gguf",
    "m_q8_0.gguf",
    "M-imatrix.gguf",
    "mmproj-F16.gguf",
    "mtp-M-Q2_K.gguf",
    "config.json",
]


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("o/r-1.5B", HubName("o/r-1.5B")),
        ("o/r:q4_k_m", HubName("o/r", quant="Q4_K_M")),
        ("o/r@v1.0:Q8_0", HubName("o/r", "v1.0", "Q8_0")),
        ("o/r:Q8_0@refs/pr/3", HubName("o/r", "refs/pr/3", "Q8_0")),
        ("o/r@refs/pr/3/a/m.gguf", HubName("o/r", "refs/pr/3", path="a/m.gguf")),
        ("o/r/a/m.gguf@dev", HubName("o/r", "dev", path="a/m.gguf")),
        ("hf.co/o/r:latest", HubName("o/r")),
        ("hf://o/r/m.gguf", HubName("o/r", path="m.gguf")),
        (f"{SITE}/o/r/", HubName("o/r")),
        (f"{SITE}/o/r/tree/refs%2Fpr%2F3/Q8_0", HubName("o/r", "refs/pr/3", path="Q8_0")),
        (f"{SITE}/o/r/blob/main/m.gguf", HubName("o/r", path="m.gguf")),
        (f"{SITE}/o/r/resolve/dev/m%2B.gguf?download=true", HubName("o/r", "dev", path="m+.gguf")),
        ("here/r:Q8_0", HubName("here/r", quant="Q8_0")),
        *((path, None) for path in ("m.gguf", "o/m.gguf", "o/m.h5", "./o/r", "/o/r", "o/r/m.h5")),
        *((path, None) for path in ("here/r", "here/r/m.gguf", "here/a:b", "o/r/../m.gguf")),
    ],
)
def test_names(name, meaning, tmp_path, monkeypatch):
    (tmp_path / "here" / "a:b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert hub_name(name) == meaning


@given(
    st.sampled_from(["main", "v1.0", "refs/pr/3", "team/fix"]),
    st.sampled_from([(None, None), ("UD-Q4_K_XL", None), (None, "a/m.gguf")]),
)
def test_a_name_reads_back_from_its_spelling(revision, choice):
    name = HubName("owner/repo", revision, *choice)
    assert hub_name(str(name)) == name


@pytest.mark.parametrize(
    "url", ["https://example.invalid/m.gguf", f"{SITE}/datasets/o", SITE + "/o"]
)
def test_other_urls_are_refused(url):
    with pytest.raises(UserError, match=r"not on the Hugging Face Hub|not the URL of a model"):
        hub_name(url)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("o/r", "M-Q4_K_M.gguf"),
        ("o/r:q2_k", "M-Q2_K.gguf"),
        ("o/r:Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("o/r:ud-q4_k_m", "M-UD-Q4_K_M.gguf"),
        ("o/r:IQ4_XS", "M.i1-IQ4_XS.gguf"),
        ("o/r:Q8_0", "m_q8_0.gguf"),
        ("o/r:M-Q2_K_L.gguf", "M-Q2_K_L.gguf"),
        ("o/r:BF16", FILES[0]),
        ("hf.co/o/r/tree/main/BF16", FILES[0]),
    ],
)
def test_a_quant_finds_its_file(name, file):
    assert choose_gguf(hub_name(name), FILES) == file


@pytest.mark.parametrize("name", ["o/r:F16", "o/r:Q4_K", "o/r/other.gguf"])
def test_an_unknown_quant_lists_the_others(name):
    quants = "BF16, IQ4_XS, Q2_K, Q2_K_L, Q4_K_M, Q8_0, UD-Q4_K_M, UD-Q4_K_XL"
    with pytest.raises(UserError, match=f"has no .* from {quants}$"):
        choose_gguf(hub_name(name), FILES)


def test_only_a_single_model_is_chosen_unasked():
    assert choose_gguf(HubName("o/r"), ["a-Q2_K.gguf", "mmproj.gguf"]) == "a-Q2_K.gguf"
    with pytest.raises(UserError, match=r"several models.* Q2_K, Q6_K"):
        choose_gguf(HubName("o/r"), ["a-Q2_K.gguf", "a-Q6_K.gguf"])
    with pytest.raises(UserError, match=r"could be 1b-Q8_0\.gguf, 3b-Q8_0\.gguf"):
        choose_gguf(HubName("o/r", quant="Q8_0"), ["1b-Q8_0.gguf", "3b-Q8_0.gguf"])
