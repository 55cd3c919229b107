"""The host's side of a step: calls to the OpenCL driver, compiled as the CPU's kernels are."""
