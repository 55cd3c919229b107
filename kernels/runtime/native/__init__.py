"""What every kernel is written with: vectors, memory, atomics and the step loop."""
