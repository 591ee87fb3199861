"""Modules that keep their stock children and fuse them. Use them in networks of your own."""

from .dense import DenseBlock
from .sequential import BNReLUConv2d, FusedSequential, Transition

__all__ = ["BNReLUConv2d", "DenseBlock", "FusedSequential", "Transition"]
