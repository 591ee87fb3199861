"""Triton kernels. Images are [pixels, channels] matrices whose rows lie `pitch` elements apart."""
