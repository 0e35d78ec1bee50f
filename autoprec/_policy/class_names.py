"""Module classes and kernels as text, in a policy's `repr` and in flags. A name means one thing."""

import contextlib
import pkgutil
import sys
from collections.abc import Iterable
from typing import Any

_IMPORT_ALIASES = {
    "hk": "haiku",
    "nn": "flax.linen",
    "nnx": "flax.nnx",
    "eqx": "equinox",
    "jnp": "jax.numpy",
}
_FRAMEWORKS = ("haiku", "flax.linen", "flax.nnx", "equinox")


def short_name(cls: type) -> str:
    """Returns a class's bare name, or its path where frameworks share names, as with Linear."""
    haikus = _in_haiku(cls.__name__)
    shared = haikus is not None or cls.__module__.partition(".")[0] in ("flax", "equinox")
    return full_name(cls) if shared and haikus is not cls else cls.__name__


def usual_name(cls: type) -> str:
    """Returns a class's name after the usual imports, such as `hk.Linear`."""
    path = import_path(cls) or ""
    for alias, module in _IMPORT_ALIASES.items():
        if path.startswith(f"{module}."):
            return alias + path.removeprefix(module)
    return cls.__name__


def full_name(item: Any) -> str:
    """Returns the path of a class or function, or else a description that names nothing else."""
    if not hasattr(item, "__qualname__"):
        return repr(item)
    return import_path(item) or f"<{item.__module__}.{item.__qualname__}>"


def import_path(item: Any) -> str | None:
    """Returns the shortest path to `item`: `haiku.Linear` outlives `haiku._src.basic.Linear`."""
    if not hasattr(item, "__qualname__"):
        return None
    packages = str(item.__module__).split(".")
    public = [name for name in packages if not name.startswith("_")]
    for parents in (*(public[: n + 1] for n in range(len(public))), packages):
        path = ".".join([*parents, item.__qualname__])
        with contextlib.suppress(ValueError):
            if _import(path) is item:
                return path
    return None


def resolve(name: str) -> Any:
    """Returns what a path names. A bare name is Haiku's class, or else the one that is loaded."""
    if "." in name:
        return _import(name)
    if cls := _in_haiku(name):
        return cls
    bases = {sys.modules[module].Module for module in _FRAMEWORKS if module in sys.modules}
    found = {cls for cls in bases | subclasses(bases) if cls.__name__ == name}
    if len(found) > 1:
        paths = sorted(map(full_name, found))
        raise ValueError(f"Several classes are called {name}. Write one of {', '.join(paths)}.")
    return found.pop() if found else _import(name)


def subclasses(bases: Iterable[type]) -> set[type]:
    """Returns every class defined so far that derives from one of `bases`."""
    children: set[type] = set().union(*map(type.__subclasses__, bases))
    return children | subclasses(children) if children else children


def _import(path: str) -> Any:
    first, dot, rest = path.partition(".")
    try:
        return pkgutil.resolve_name(_IMPORT_ALIASES.get(first, first) + dot + rest)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot import {path} ({error}). Name a class with its module, as in haiku.Linear, "
            "and put quotes around paths and formats."
        ) from None


def _in_haiku(name: str) -> type | None:
    import haiku as hk  # It imports Flax, which a program without either should not pay for.

    found = (getattr(module, name, None) for module in (hk, hk.nets))
    return next((cls for cls in found if isinstance(cls, type)), None)
