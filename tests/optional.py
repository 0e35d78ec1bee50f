"""Libraries that a new JAX can break. If one cannot be imported, its tests skip by name."""

import importlib

import pytest

BROKEN = {}  # The import error of each such library, as text.


class _Absent(type):
    """Stands for a library and all that is in it. Subclassing it works, and calling it skips."""

    def __getattr__(cls, name):
        if name.startswith("_") or name == "pytestmark":
            raise AttributeError(name)
        return _Absent(name, (), {"library": cls.library})

    def __call__(cls, *args, **kwargs):
        pytest.skip(reason(cls.library))


def reason(library):
    return f"{library} cannot be imported: {BROKEN.get(library)}"


def needs(library):
    """Returns the mark for a test that needs a library without calling it."""
    return pytest.mark.skipif(library in BROKEN, reason=reason(library))


def _load(library):
    try:
        return importlib.import_module(library)
    except ImportError as error:
        BROKEN[library] = str(error)
        return _Absent(library, (), {"library": library})


nnx = _load("flax.nnx")
