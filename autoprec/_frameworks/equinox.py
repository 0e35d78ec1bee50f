"""Equinox, which has no interceptors."""

from autoprec._frameworks.registry import Framework, register


def _is_layer(cls: type) -> bool:
    """Tells layers from the modules with which Equinox wraps functions, as in `filter_jit`."""
    package = cls.__module__.split(".")
    return package[0] != "equinox" or package[1:2] == ["nn"]


register(Framework("equinox", is_layer=_is_layer))
