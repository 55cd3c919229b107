import os
from functools import cache

import pytest
from hypothesis import Phase, settings

from spmd.errors import UserError
from spmd.io.repack import repack
from spmd.io.sources.opening import open_source
from spmd.kernels.quantize import Quantizer
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler

# The tests start a thousand processes, and without bytecode each would compile spmd again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("examples", deadline=None, phases=[Phase.explicit])
settings.register_profile("brief", settings.get_profile("seeded"), max_examples=6)
settings.load_profile("seeded")

# `make test` runs the tests whose names start so. They need no root, and compile few kernels.
QUICK = (
    "batch/test_batch_files.py",
    "batch/test_input_changes.py",
    "cli/test_outputs.py",
    "cli/test_perplexity.py",
    "cli/test_repack_command.py",
    "distributed/test_mailbox.py",
    "distributed/test_messages.py",
    "engine/test_scheduler.py",
    "executor/test_routes.py",
    "io/test_layouts.py",
    "kernels/test_formats.py",
    "launch/test_launch.py",
    "models/test_keys.py",
    "models/test_layers.py",
    "models/test_logits.py::test_tiny_models_agree_with_transformers[3]",
    "parallel/test_shards.py",
    "planner/",
    "sampling/",
    "server/test_api.py",
    "text/",
)
# CI has no time for these, and other cases cover most of what they do.
THOROUGH = (
    "comm/test_collectives.py::test_every_algorithm_agrees_with_numpy_and_on_all_ranks[2]",
    "comm/test_network.py::test_a_token_of_qwen3_8b_costs",
    "comm/test_network.py::test_tuning_is_kept_until_the_network_changes",
    "distributed/test_stalls.py::test_a_link_breaks_while_the_model_loads[spmd.comm.stopwatch",
    "engine/test_mtp.py::test_the_head_agrees_with_numpy_on_three_ranks",
    "kernels/test_arm.py::test_the_ops",
    "kernels/test_compiler.py::test_each_instruction_set_gets_its_own_dot_product[neon",
    "kernels/test_compiler.py::test_each_instruction_set_gets_its_own_dot_product[portable",
    "kernels/test_opencl.py::test_opencl_kernels_have_no_race",
    "kernels/test_opencl.py::test_opencl_shapes_change_no_bit[qwen3-moe]",
    "kernels/test_ops.py::test_matmul[opencl-iq1",
    "kernels/test_ops.py::test_matmul[opencl-iq3",
    "kernels/test_ops.py::test_matmul[opencl-nvfp4]",
    "kernels/test_ops.py::test_matmul[opencl-q3_t]",
    "kernels/test_recurrent_ops.py::test_a_row_keeps_its_bits_however_its_sequence_is_cut[opencl-g",
    "kernels/test_recurrent_ops.py::test_a_row_keeps_its_bits_however_its_sequence_is_cut[wide",
    "models/test_logits.py::test_every_way_to_split_agrees_with_transformers[3-",
    "models/test_logits.py::test_tiny_models_agree_across_hosts[[1, 1]]",
    "models/test_logits.py::test_tiny_models_agree_on_opencl[None",
)
# Between them, the first have every kind of table, factor and grid that the second have.
LOW_BIT_FORMATS = "q2_k", "nvfp4", "mxfp4", "iq3_xxs", "iq2_xs", "iq1_m", "q3_t"
RARER_FORMATS = "q3_k", "iq4_nl", "iq4_xs", "iq3_s", "iq2_s", "iq2_xxs", "iq1_s"
RARER_FORMATS += "q2_t", "q4_t"
SLOW_MARKERS = "alone", "large", "thorough"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each kernel takes seconds to compile, so the usual run has every format's matmul only on
    the two backends that users get."""
    # The slowest files come first, so that both workers end together.
    items.sort(key=lambda item: item.path.parent.name not in ("models", "parallel", "kernels"))
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(THOROUGH):
            item.add_marker(pytest.mark.thorough)
        is_slow = any(map(item.get_closest_marker, SLOW_MARKERS))
        if item.nodeid.removeprefix("tests/").startswith(QUICK) and not is_slow:
            item.add_marker(pytest.mark.quick)
        case = item.callspec.params if hasattr(item, "callspec") else {}
        if item.path.name != "test_ops.py":
            continue
        format = case["format"].name if "format" in case else case.get("name")
        if format in RARER_FORMATS:
            is_usual = False
        elif format in LOW_BIT_FORMATS:
            is_usual = case["backend"] in (isa.available()[0].name, "avx2", "opencl")
            is_usual &= item.originalname == "test_matmul"
        elif case["backend"] in (isa.available()[0].name, "opencl"):
            is_usual = "embed" not in item.name or format in ("f16", "q4_0", "q4_k")
        else:
            is_usual = format == "q4_0" and "matmul" in item.name
        if not is_usual:
            item.add_marker(pytest.mark.thorough)


@pytest.fixture(scope="session", autouse=True)
def spmd_cache(request, tmp_path_factory):
    """Apart from the user's. Compiled kernels are kept from run to run, and models are not."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "kernels").symlink_to(request.config.cache.mkdir("kernels"))
    os.environ["SPMD_CACHE"] = str(folder)
    os.environ.pop("SPMD_MODEL", None)
    return folder


@pytest.fixture
def fresh_cache(spmd_cache, tmp_path):
    """One that holds nothing but compiled kernels."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "kernels").symlink_to(spmd_cache / "kernels")
    return str(tmp_path / "cache")


@pytest.fixture(scope="session")
def quantizer(spmd_cache):
    return Quantizer(Compiler(isa.available()[0], spmd_cache / "kernels"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub, with an empty cache, for this process and those that it starts."""
    from support.hub import serving

    with serving(tmp_path / "huggingface", monkeypatch) as server:
        yield server


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from support import tiny  # its ml_dtypes takes 6 s to import under qemu

    @cache
    def make(name="llama"):
        return tiny.write_checkpoint(tmp_path_factory.mktemp("source") / name, tiny.CONFIGS[name])

    return make


@pytest.fixture(scope="session")
def model_file(checkpoint, tmp_path_factory):
    @cache
    def make(name="llama", quant="f16"):
        is_tiny = "/" not in name
        try:
            source = open_source(str(checkpoint(name)) if is_tiny else name)
        except UserError as error:
            if is_tiny or os.environ.get("CI"):
                raise
            pytest.skip(f"the Hub is out of reach: {error}")
        path = tmp_path_factory.mktemp("model") / "model.h5"
        repack(source, path, quant)
        return path

    return make
