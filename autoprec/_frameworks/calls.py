"""What happens around a module's method, whichever library the module comes from."""

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeAlias

import jax

from autoprec._blocks.context import current_policy, module_region
from autoprec._cast.trees import cast_tree
from autoprec._frameworks import averages
from autoprec._policy.matching import glob_matches, matching_rules
from autoprec._policy.policy import Policy

Path: TypeAlias = tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleCall:
    """A module that is running one of its methods."""

    module: Any
    path: Path


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: list[ModuleCall] = []


_running = _Running()

# What the next module to be called must return. It changes traces, so it is in jit's cache key.
outermost_returns = jax.make_user_context(None)

# The beginnings of globs that the running module matches, such as "encoder" of "encoder/mlp".
# A jitted function that calls modules must be traced again wherever these differ.
_partial_matches = jax.make_user_context(frozenset())


def running() -> list[ModuleCall]:
    """Returns this thread's module calls, the outermost first."""
    return _running.calls


def run(call: ModuleCall, method: Callable[[], Any], *, default: str | None = None) -> Any:
    """Returns `method()`, run under the rule for its module and cast to any `output_dtype`.

    `default` is the format for a module that no rule matches.
    """
    if current_policy() is None:
        with _entered(call):
            return method()
    # Lifted transformations call a copy of the module, so identity would not do.
    calls_itself = any(
        outer.path == call.path and type(outer.module) is type(call.module)
        for outer in running()[-1:]
    )
    dtype, method = outermost_returns.value, averages.guarded(call.module, method)
    with (
        region(call, default) as rule,
        outermost_returns(None),
        _partial_matches(frozenset(_matching_beginnings(call.path))),
    ):
        with _entered(call):
            out = method()
        if isinstance(rule, Policy) and rule.output_dtype is not None and not calls_itself:
            dtype = rule.output_dtype
        return cast_tree(out, dtype)


@contextlib.contextmanager
def region(call: ModuleCall, default: str | None = None) -> Iterator[Any]:
    """Applies the rules for a module, and yields the one that matched it, if any.

    A rule also covers what lies below a path that is not being called: a list of layers, an
    `hk.name_scope`, or a module whose child is used directly.
    """
    with contextlib.ExitStack() as stack:
        if _policy().modules:
            for owner in (call.path[:length] for length in range(1, len(call.path))):
                entered = any(outer.path[: len(owner)] == owner for outer in running())
                if not entered and matching_rules(_policy(), owner):
                    stack.enter_context(module_region(owner))
        yield stack.enter_context(module_region(call.path, type(call.module), default))


def frames() -> Iterator[FrameType]:
    """Yields the Python frames between here and the innermost running module call."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not run.__code__:
        yield frame
        frame = frame.f_back


def globs(policy: Policy) -> list[str]:
    """Returns the policy's path rules."""
    return [key for key, _ in policy.modules if isinstance(key, str)]


@contextlib.contextmanager
def _entered(call: ModuleCall) -> Iterator[None]:
    running().append(call)
    try:
        yield
    finally:
        running().pop()


def _matching_beginnings(path: Path) -> Iterator[str]:
    for glob in globs(_policy()):
        while glob := glob.rpartition("/")[0]:
            if glob_matches(glob, path):
                yield glob


def _policy() -> Policy:
    policy = current_policy()
    assert policy is not None
    return policy
