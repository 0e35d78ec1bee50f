"""Module rules for Flax NNX and Equinox, which have no interceptors.

Their modules' methods are wrapped instead, as `nnx.tabulate` does: only while some thread is in
a block that needs it. Instances are never touched, and other threads pass straight through.
"""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from autoprec._engine.context import current_policy
from autoprec._frameworks import attribute_paths, calls

_LIBRARIES = ("flax.nnx", "equinox")


class _State(threading.local):
    blocks = 0


_state = _State()
_lock = threading.Lock()
_open_blocks = 0
_wrapped: dict[type, dict[str, Any]] = {}


@contextlib.contextmanager
def intercept() -> Iterator[None]:
    """Intercepts this thread's modules of every NNX and Equinox class defined so far."""
    global _open_blocks
    with _lock:
        _open_blocks += 1
    _state.blocks += 1
    try:
        with _lock:
            for cls in _module_classes() - _wrapped.keys():
                _wrap_class(cls)
        yield
    finally:
        _state.blocks -= 1
        with _lock:
            _open_blocks -= 1
            while _wrapped and not _open_blocks:
                _unwrap_class(*_wrapped.popitem())


def _bases() -> tuple[type, ...]:
    found = (getattr(sys.modules.get(name), "Module", None) for name in _LIBRARIES)
    return tuple(base for base in found if base is not None)


def _module_classes() -> set[type]:
    classes: set[type] = set()
    pending = list(_bases())
    while pending:
        subclasses = set(type.__subclasses__(pending.pop())) - classes
        classes |= subclasses
        pending.extend(subclasses)
    return set(filter(attribute_paths.is_layer_class, classes))


def _wrap_class(cls: type) -> None:
    _wrapped[cls] = {}
    for name, method in list(vars(cls).items()):
        # `__call__` may be a jitted function. Other names keep such an object's attributes.
        if name == "__call__":
            wanted = hasattr(method, "__get__") and not isinstance(
                method, (staticmethod, classmethod)
            )
        else:
            wanted = inspect.isfunction(method) and not name.startswith("_")
        if wanted:
            _wrapped[cls][name] = method
            setattr(cls, name, _Wrapper(method))


def _unwrap_class(cls: type, methods: dict[str, Any]) -> None:
    for name, method in methods.items():
        if isinstance(vars(cls).get(name), _Wrapper):
            setattr(cls, name, method)


class _Wrapper:
    """A method that goes through the module rules.

    Wrappers of one method are equal, since bound methods end up in jit's cache keys.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self.__wrapped__ = method
        for name in functools.WRAPPER_ASSIGNMENTS:
            if hasattr(method, name):
                setattr(self, name, getattr(method, name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Wrapper) and self.__wrapped__ is other.__wrapped__

    def __hash__(self) -> int:
        return id(self.__wrapped__)

    def __get__(self, module: Any, cls: type | None = None) -> Any:
        if not _state.blocks:
            return self.__wrapped__.__get__(module, cls)
        return self if module is None else types.MethodType(self, module)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = functools.partial(self.__wrapped__.__get__(module, type(module)), *args, **kwargs)
        policy = current_policy()
        if policy is None:
            return method()
        # Class rules need no path, and finding one is not free.
        path = attribute_paths.locate(module, _bases()) if calls.globs(policy) else ()
        return calls.run(calls.Call(module, path), method)
