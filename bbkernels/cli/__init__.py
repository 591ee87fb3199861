"""The commands of `python -m bbkernels`."""
