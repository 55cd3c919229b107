"""Prints an OpenCL device's speed and memory beside the CPU's, its bandwidth and PyTorch's.

python benchmarks/gpu.py model.h5 --config tests/shapes/qwen3-8b
"""

import json
import statistics
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import cyclopts
import numpy as np
from commands import output

from spmd.cli.display import print_table
from spmd.io.cache_folder import cache_folder
from spmd.io.mapping import LazyWeights
from spmd.io.model_file import Manifest
from spmd.kernels import ops
from spmd.kernels.backend import PAGE, Backend, Capacity, Segment
from spmd.kernels.cpu.backend import CpuBackend
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler
from spmd.parallel.builder import build_program
from spmd.parallel.plan import Plan
from spmd.parallel.shard import Shard
from spmd.planner.cost_model import CostModel
from spmd.topology.devices import open_device
from spmd.topology.opencl_survey import survey

READ = """kernel void sum(global const uint4 *x, global uint4 *out) {
    uint4 total = 0;
    for (int n = 0; n < 4; n++) total += x[get_global_id(0) + n * get_global_size(0)];
    if (total.x == 1) *out = total;
}"""


def bandwidth(backend: Backend) -> float:
    """Returns the bytes per second of a kernel that only reads."""
    import pyopencl as cl

    device = backend.device
    size = min(1 << 30, 1 << (device.info.largest_buffer.bit_length() - 1))
    x, out = device.allocate(size, "the test"), device.allocate(16, "the test")
    cl.enqueue_fill_buffer(device.queue, x, np.uint32(2), 0, size)
    kernel = cl.Kernel(cl.Program(device.context, READ).build(), "sum")
    events = [kernel(device.queue, (size // 64,), None, x, out) for _ in range(10)]
    device.queue.finish()
    return size / min(each.profile.end - each.profile.start for each in events) * 1e9


def shard_ms(backend: Backend, manifest: Manifest, ranks: int) -> float:
    """Returns a token's milliseconds on the first of so many ranks, without its collectives."""
    shard = Shard(manifest.header, Plan.equal_shares(manifest.spec, ranks), 0)
    whole = build_program(shard)
    kept = tuple(op for op in whole.ops if not isinstance(op, ops.Collective))
    program, groups = ops.Program(kept, whole.result), len(manifest.spec.cache_groups)
    capacity = Capacity(rows=1, pages=(1,) * groups, outputs=1, context=PAGE)
    weights, times = LazyWeights(manifest, shard.parts(), evicts=False), []
    with closing(backend.bind(program, weights, capacity)) as executable:
        for position in range(12):
            executable.run([Segment([0], position, [[0]] * groups)])
            times.append(np.ptp(executable.timeline.clock) / 1e6)
    return statistics.median(times)


def pytorch_decode(config: Path) -> float | None:
    if not (find_spec("torch") and find_spec("transformers")):
        return None
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if not torch.cuda.is_available():
        return None
    with torch.device("cuda"), torch.inference_mode():
        shape, token, past = AutoConfig.from_pretrained(config), torch.tensor([[1]]), None
        model, times = AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16), []
        for _ in range(80):
            started = time.perf_counter()
            result = model(token, past_key_values=past)
            token, past = result.logits.argmax(-1), result.past_key_values
            torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
    return 1 / statistics.median(times)


def compare(model: Path, *, config: Path | None = None, prefill: int = 512) -> None:
    """`config` is the model's shape, for PyTorch."""
    manifest, rows = Manifest.read(model), []
    token_bytes, context = (
        CostModel(manifest.header).loads(0).read.sum(),
        min(1024, manifest.spec.context),
    )
    for device in ("cpu", "opencl"):
        flags = "--model", model, "--device", device, "--json"
        bench = "spmd.bench", "model", "--prefill", prefill, "--decode", 32
        speed = json.loads(output(sys.executable, "-m", *bench, *flags))
        request = "--prompt", "Why is the sky blue?", "--max-tokens", 32, "--context", context
        (rank,) = json.loads(output(sys.executable, "-m", "spmd.infer", *request, *flags))["ranks"]
        rates = speed["prefill_tok_s"], speed["decode_tok_s"]
        figures = *rates, rates[1] * token_bytes / 1e9, rank["peak_rss_bytes"] / 1e6
        rows.append([rank["device"], *(f"{each:.1f}" for each in figures)])
    print_table(("", "prefill tok/s", "decode tok/s", "GB/s", "host MB"), rows, sys.stdout)

    cpu = CpuBackend(Compiler(isa.available()[0], cache_folder("kernels")), rank["threads"])
    backend = open_device(survey(afresh=False)[0], cpu)
    peak, decode = bandwidth(backend), rates[1]
    print(f"Decode reads {decode * token_bytes / peak:.0%} of the device's {peak / 1e9:.0f} GB/s.")
    for ranks in (1, 2, 4, 8):
        print(f"A token takes 1 shard of {ranks} {shard_ms(backend, manifest, ranks):.2f} ms.")
    if peer := config and pytorch_decode(config):
        print(f"PyTorch in bf16 decodes {peer:.1f} tok/s; spmd is {decode / peer:.2f}x that.")
    elif config:
        print("PyTorch was not timed: that needs torch with CUDA, and transformers.")


if __name__ == "__main__":
    cyclopts.run(compare)
