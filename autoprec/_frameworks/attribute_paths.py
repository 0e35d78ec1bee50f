"""Paths for modules that have no names, as in NNX: the attributes that lead to them."""

from collections.abc import Iterator
from typing import Any

from autoprec._frameworks import calls
from autoprec._frameworks.calls import ModuleCall, Path
from autoprec._frameworks.registry import FRAMEWORKS

# Stands for a component that could be one of several. Only a wildcard matches it.
_UNKNOWN = "<unknown>"


def base_classes() -> tuple[type, ...]:
    """Returns the `Module` class of each imported framework that has no interceptors."""
    return tuple(found.base for found in FRAMEWORKS if found.is_layer and found.base)


def is_layer_class(cls: type) -> bool:
    """Returns whether the framework of a module class counts it as a layer."""
    return any(f.is_layer(cls) for f in FRAMEWORKS if f.is_layer and issubclass(cls, f.base or ()))


def locate(module: Any) -> Path:
    """Returns the path of a module that is being called, such as `("blocks", "0", "mlp")`."""
    bases = base_classes()
    outer = [call for call in reversed(calls.running()) if isinstance(call.module, bases)]
    for call in outer:
        path = _path_within(call.module, module, bases)
        if path is not None:
            return (*call.path, *path)
    # Its owner is not running: the user wrote `model.head(x)`, or the owner is a copy made by a
    # transformation. Either way, one of the callers holds the owner.
    for owner in _modules_held_by_callers(bases):
        path = _path_within(owner, module, bases)
        if path:
            return (*_path_of_original(owner, outer, bases), *path)
    return _path_of_original(module, outer, bases)


def _path_within(owner: Any, module: Any, bases: tuple[type, ...]) -> Path | None:
    return next((path for path, found in _walk(owner, bases) if found is module), None)


def _path_of_original(copy: Any, outer: list[ModuleCall], bases: tuple[type, ...]) -> Path:
    """Finds the module that scan, remat or jit copied, by its class and its plain attributes."""
    if not outer:
        return ()
    alike = [
        path
        for path, found in _walk(outer[0].module, bases)
        if type(found) is type(copy) and _settings(found) == _settings(copy)
    ]
    if not alike or len(set(map(len, alike))) > 1:
        return (*outer[0].path, _UNKNOWN)
    shared = (names[0] if len(set(names)) == 1 else _UNKNOWN for names in zip(*alike, strict=True))
    return (*outer[0].path, *shared)


def _settings(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, (int, str))}


def _walk(root: Any, bases: tuple[type, ...]) -> Iterator[tuple[Path, Any]]:
    """Yields `root` and each module in it, nearest first."""
    pending: list[tuple[Path, Any]] = [((), root)]
    seen = {id(root)}
    for path, node in pending:
        if isinstance(node, bases):
            yield path, node
            children: Any = vars(node).items()
        else:
            children = node.items() if isinstance(node, dict) else enumerate(node)
        for name, child in children:
            if isinstance(child, (*bases, list, tuple, dict)) and id(child) not in seen:
                seen.add(id(child))
                pending.append(((*path, str(name)), child))


def _modules_held_by_callers(bases: tuple[type, ...]) -> Iterator[Any]:
    """Yields the modules in local variables, up to the innermost running module call."""
    for frame in calls.frames():
        if not frame.f_globals.get("__name__", "").startswith("autoprec."):
            for value in list(frame.f_locals.values()):
                if issubclass(type(value), bases) and is_layer_class(type(value)):
                    yield value
