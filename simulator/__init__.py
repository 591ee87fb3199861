"""Runs the compiled kernels, Triton's and csrc's, on CPU tensors in a simulated GPU. See docs/simulator.md."""
