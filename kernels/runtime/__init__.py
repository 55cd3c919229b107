"""The kernel compiler, call table and thread pool, which both backends and the collectives use."""
