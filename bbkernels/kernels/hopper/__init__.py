"""The extension's sm_90 kernels, a file for each one in csrc/hopper: what it takes, and its launch."""
