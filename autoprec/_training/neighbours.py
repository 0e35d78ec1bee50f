"""Refuses a place in an `optax.chain` where its neighbours would undo the optimizer's work.

Optax tells a transformation nothing of those around it, so they are read from its frames.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from autoprec._cast.trees import is_narrow, widen
from autoprec._training import probing
from autoprec._training.arrays import all_finite

Link: TypeAlias = tuple[Callable[..., Any], Any]  # An `update` function and its state.

_PROBES = (2.0**-20, 1), (2.0**10, 1), (2.0**-10, 2**30)  # An update, and the count of steps.
_safe_before, _safe_after = (weakref.WeakSet[Callable[..., Any]]() for _ in range(2))


def check(grads: Any, params: Any, *, dynamic: bool, rounds: bool) -> None:
    """Raises if no overflow can reach a `dynamic` scale, or if an update that `rounds` changes."""
    for maker, names in _callers() if dynamic or rounds else ():
        if dynamic and maker in ("apply_if_finite", "MultiSteps"):
            raise ValueError(
                f"optax.{maker} is outside autoprec.optimizer, where it keeps an overflow from the "
                "loss scale. Leave it out: the optimizer skips such steps, and has accumulate=."
            )
        before, after = _links(maker, names)
        for update, state in before if dynamic else ():
            if update not in _safe_before and _hides(update, state, grads, params):
                raise ValueError(
                    f"{_name(update)}, earlier in an optax.chain, hides an overflow or keeps it "
                    "for good, so the loss scale cannot find its level. Put it inside: "
                    "autoprec.optimizer(optax.chain(...), policy)."
                )
            _safe_before.add(update)
        for update, state in after if rounds else ():
            if update not in _safe_after and any(
                _changes(update, state, params, *x) for x in _PROBES
            ):
                raise ValueError(
                    f"{_name(update)}, later in an optax.chain, changes updates that were rounded "
                    "to land on 16-bit weights, so small steps would be lost. Put it inside "
                    "autoprec.optimizer, which must come last."
                )
            _safe_after.add(update)


def _callers() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the name and the variables of each Optax transformation that is calling us."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("optax."):
            yield frame.f_code.co_qualname.partition(".")[0], frame.f_locals


def _links(maker: str, names: dict[str, Any]) -> tuple[Sequence[Link], Sequence[Link]]:
    """Returns the transformations of a chain that have run, and those that will."""
    match maker, names:
        case "chain", {"update_fns": updates, "state": states, "new_state": done}:
            links = list(zip(updates, states, strict=True))
        case "named_chain", {"transforms": named, "state": states, "new_state": done}:
            links = [(tx.update, states[name]) for name, tx in named]
        case _:
            return (), ()
    return links[: len(done)], links[len(done) + 1 :]


def _hides(update: Any, state: Any, grads: Any, params: Any) -> bool:
    found = filter(None, [_probe(update, state, grads, params, x) for x in (jnp.inf, jnp.nan)])
    with probing.aside():
        return any(all_finite(updates) or not all_finite(new) for updates, new in found)


def _changes(update: Any, state: Any, params: Any, step: float, count: int) -> bool:
    if (found := _probe(update, state, params, params, step, count)) is None:
        return False
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(found[0]), strict=False)
    with probing.aside():  # An update of zero, as for a frozen layer, lands on the weight too.
        return any(is_narrow(p) and ((x != step) & (x != 0)).any() for p, x in pairs)


def _probe(update: Any, state: Any, grads: Any, params: Any, value: float, count: int = 1) -> Any:
    """Returns the updates and the state for gradients of one value, or None if it cannot run."""
    with probing.aside():
        given = widen(probing.small(grads, value)), *probing.small((state, params), 0.5, count)
        try:
            return update(*given, value=jnp.ones(()))
        except Exception:  # It needs more than we can give it here, such as a mapped axis.
            return None


def _name(update: Any) -> str:
    held = inspect.getclosurevars(update).nonlocals if inspect.isfunction(update) else {}
    if "tx" in held and update.__qualname__.startswith("with_extra_args_support"):
        return _name(held["tx"].update)
    return getattr(update, "__qualname__", "A transformation").partition(".")[0]
