"""Module rules for frameworks that have no interceptors, such as Flax NNX and Equinox.

Their modules' methods are wrapped instead, as `nnx.tabulate` does: only while some thread is in
a block that needs it. Instances are never touched, and other threads pass straight through.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.source_info_util import transform_name_stack

from autoprec._blocks.context import current_policy
from autoprec._frameworks import attribute_paths, calls
from autoprec._policy.class_names import subclasses


class ModulePath(str):
    """A module's whole path in a name stack. It is no scope, so that no rule matches it twice."""


class _State(threading.local):
    blocks = 0


_state = _State()
_lock = threading.Lock()
_open_blocks = 0
_wrapped: dict[type, dict[str, tuple[Any, Any]]] = {}  # Each method, and its wrapper.

# The running module's path inside `labelled`, else None. Traces record it, so it keys jit's cache.
_label = jax.make_user_context(None)


@contextlib.contextmanager
def intercept() -> Iterator[None]:
    """Intercepts this thread's modules of every such class defined so far."""
    global _open_blocks
    with _lock:
        _open_blocks += 1
    _state.blocks += 1
    try:
        with _lock:
            classes = subclasses(attribute_paths.base_classes()) - _wrapped.keys()
            for cls in filter(attribute_paths.is_layer_class, classes):
                _wrap_class(cls)
        yield
    finally:
        _state.blocks -= 1
        with _lock:
            _open_blocks -= 1
            while _wrapped and not _open_blocks:
                _unwrap_class(*_wrapped.popitem())


@contextlib.contextmanager
def labelled() -> Iterator[None]:
    """Puts each module's `ModulePath` in the name stack, with or without autocast, for reports."""
    with intercept(), _label(""):
        yield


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
            wrapper = _cached_wrapper(method) if inspect.isfunction(method) else _wrapper(method)
            _wrapped[cls][name] = method, wrapper
            setattr(cls, name, wrapper)


def _unwrap_class(cls: type, methods: dict[str, tuple[Any, Any]]) -> None:
    for name, (method, wrapper) in methods.items():
        if vars(cls).get(name) is wrapper:
            setattr(cls, name, method)


def _cached_wrapper(method: Any) -> Callable[..., Any]:
    """Gives a method the same wrapper each time, since bound methods end up in jit's cache keys."""
    cached = vars(method).get("_autoprec_wrapper")
    if cached is None or cached.__wrapped__ is not method:  # Decorators copy attributes.
        cached = method._autoprec_wrapper = _wrapper(method)
    return cached


def _wrapper(method: Any) -> Callable[..., Any]:
    @functools.wraps(method, updated=("__dict__",) if inspect.isfunction(method) else ())
    def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(method.__get__(module, type(module)), *args, **kwargs)
        if _label.value is not None:
            call = calls.ModuleCall(module, attribute_paths.locate(module))
            label = ModulePath("/".join(call.path))
            with _label(label), transform_name_stack(label) if label else contextlib.nullcontext():
                return calls.run(call, bound)
        policy = current_policy() if _state.blocks else None
        if policy is None:
            return bound()
        # Class rules need no path, and finding one is not free.
        path = attribute_paths.locate(module) if calls.globs(policy) else ()
        return calls.run(calls.ModuleCall(module, path), bound)

    return wrapper
