"""Tracing and replay of torch functions, with guards on their inputs, on the CPU and as CUDA graphs."""
