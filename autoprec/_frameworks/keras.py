"""Keras, whose layers open named scopes. Reports need only know to skip its source lines."""

from autoprec._frameworks.registry import Framework, register

register(Framework("keras"))
