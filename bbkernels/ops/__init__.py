"""Differentiable chains of steps, each a schedule of primitives forward and backward."""
