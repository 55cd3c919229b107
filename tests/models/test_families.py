"""The cases of `support/families` against transformers. All of them share each job."""

from functools import cache

import numpy as np
import pytest

from spmd.calibration.choice import choose_calibration
from spmd.io.resolve import resolve
from support import cases, jobs, tiny
from support.backends import first_device
from support.jobs import thorough

TOLERANCE = 5e-3  # as in test_logits.py
CASES = cases.chosen_cases()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For a format, each case's model files: from its checkpoint, and from its GGUF."""
    folder = tmp_path_factory.mktemp("cases")
    sources = [(name, cases.write(folder / name, name)) for name in CASES]
    sources += [(name, cases.GOLDEN / f"{name}.gguf") for name in CASES if CASES[name].has_gguf]
    return cache(lambda quant: {(n, path.name): resolve(str(path), quant) for n, path in sources})


def run(files, **launch):
    if "opencl" in launch.get("device", ""):
        first_device()
    found = jobs.logits([(file, tiny.TOKENS) for file in files.values()], **launch)
    return dict(zip(files, found, strict=True))


def errors(files, **launch):
    return {key: cases.errors(logits, key[0]) for key, logits in run(files, **launch).items()}


def correlation(logits, name):
    golden = np.load(cases.GOLDEN / f"{name}.npy")
    return np.corrcoef(logits[tiny.KEPT].ravel(), golden.ravel())[0, 1]


@pytest.mark.parametrize(
    ("ranks", "device", "cluster"),
    [
        (3, "cpu", {}),
        (1, "opencl", {}),
        *(thorough(ranks, "cpu", {}) for ranks in (1, 8)),
        *(thorough(ranks, "opencl", {}) for ranks in (3, 8)),
        thorough(3, "cpu,opencl,opencl", {}),
        thorough(3, "cpu", {"plan": "pipeline"}),
        thorough(3, "cpu", {"exact": True}),
        thorough(4, "cpu", {"decode_context_parallel_size": 4}),
        thorough(5, "cpu", {"stages": 2, "experts": "whole"}),
        thorough(3, "opencl", {"stages": 2, "experts": "whole"}),
    ],
    ids=str,
)
def test_cases_agree_with_transformers(models, ranks, device, cluster):
    found = errors(models("f16"), ranks=ranks, device=device, cluster=cluster)
    assert not {key: each.max() for key, each in found.items() if not each.max() < TOLERANCE}


def test_the_tolerance_catches_each_feature_left_out(tmp_path):
    files = {}
    for name, case in CASES.items():
        for feature, change in case.without.items():
            folder = cases.write(tmp_path / str(len(files)), name, case.changed(change))
            files[name, feature] = resolve(str(folder), "f16")
    found = errors(files)
    assert not {key: each.max() for key, each in found.items() if not each.max() > 10 * TOLERANCE}


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_q8_cache_stays_close(models, device):
    """The median, since rounding may send a row to other experts."""
    found = errors(models("f16"), ranks=3, device=device, cache_type="q8")
    assert not {key: np.median(each) for key, each in found.items() if not np.median(each) < 0.15}


@pytest.mark.thorough
def test_q4_stays_close_and_has_the_same_bits_on_any_ranks(models):
    alone, split = run(models("q4")), run(models("q4"), ranks=3, cluster={"exact": True})
    for (name, source), logits in alone.items():
        assert correlation(logits, name) > 0.8, source
        np.testing.assert_array_equal(split[name, source], logits, source)


@pytest.mark.thorough
def test_a_calibrated_q4_stays_close(tmp_path):
    (text := tmp_path / "text").write_text(tiny.byte_tokenizer().decode(tiny.LONG_TOKENS))
    calibration, files = choose_calibration(text, None), {}
    for name in filter(lambda name: CASES[name].can_calibrate, CASES):
        files[name] = resolve(
            str(cases.write(tmp_path / name, name)), "q4", calibration=calibration
        )
    for name, logits in run(files).items():
        assert correlation(logits, name) > 0.8, name
