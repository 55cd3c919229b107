"""The ops that layers emit and backends run, with a file for each kind."""

# ruff: noqa: F403
from spmd.kernels.ops.attention import *
from spmd.kernels.ops.buffers import *
from spmd.kernels.ops.collectives import *
from spmd.kernels.ops.context_parallel import *
from spmd.kernels.ops.experts import *
from spmd.kernels.ops.matmul import *
from spmd.kernels.ops.program import *
from spmd.kernels.ops.recurrent import *
from spmd.kernels.ops.rowwise import *
