"""Flax NNX, which has no interceptors."""

from autoprec._frameworks.registry import Framework, register

register(Framework("flax.nnx", is_layer=lambda cls: True))
