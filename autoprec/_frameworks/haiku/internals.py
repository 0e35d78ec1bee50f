"""Every use of Haiku's internals, each with the public feature that would replace it."""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import haiku as hk
from haiku._src import base, lift


@contextlib.contextmanager
def outermost(**callbacks: Callable[..., Any]) -> Iterator[None]:
    """Installs callbacks that run around all others, each by its stack's name, as `param_getter`.

    `hk.custom_creator` and its siblings refuse to start outside `hk.transform`.
    """
    with contextlib.ExitStack() as undo:
        for name, callback in callbacks.items():
            stack = getattr(base, f"{name}_stack")
            stack.pushleft(callback)
            undo.callback(stack.popleft)
        yield


def transforms() -> list[Any]:
    """Returns the running `init` and `apply` calls, the outermost first."""
    return list(base.context_stack)[::-1]


def frame_id() -> int:
    """Identifies the innermost `init`, `apply`, or body of `hk.scan` and the like."""
    return base.current_frame().frame_id


def state() -> MutableMapping[str, MutableMapping[str, Any]]:
    """Returns the live state, as `StatePair`s. `hk.set_state` reaches one module's only."""
    live = base.current_frame().state
    assert live is not None
    return live


def at_top_level() -> bool:
    """Returns whether we are in `init` or `apply` itself, and in no transformation inside it."""
    if not base.inside_transform():
        return False
    levels = base.current_frame().jax_trace_stack
    return len(levels) == 1 and levels.peek() == base.JaxTraceLevel.current()


def is_lift(module: hk.Module) -> bool:
    """Returns whether this is the module through which `hk.lift` hands over parameters."""
    return isinstance(module, lift.LiftingModule)


def layer_stack_prefix(module: Any) -> str | None:
    """Returns where `hk.layer_stack` stores its layers' parameters, if `module` lifts them."""
    if is_lift(module) and getattr(module._init_fn, "__module__", "").endswith(".layer_stack"):
        return module.prefix_name
    return None
