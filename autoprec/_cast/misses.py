"""Warns when part of a block escapes its policy."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax import lax

from autoprec import _jax
from autoprec._cast.region import CURRENT, MATCHED
from autoprec._policy.policy import Compute, Policy, pattern_name

# Ways to ask for no more than one 16-bit pass. `jax.nn.dot_product_attention` uses the presets.
_PRESETS = ("DEFAULT", "BF16_BF16_F32", "F16_F16_F32")
_ORDINARY = (None, lax.Precision.DEFAULT, *(lax.DotAlgorithmPreset[n] for n in _PRESETS))


class AutocastWarning(UserWarning):
    """Some code in an autocast block did not get the policy that was meant for it.

    >>> import autoprec, warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", autoprec.AutocastWarning)  # As a test suite might.
    """


class _Activity(threading.local):
    ops: int = 0
    declined: tuple[Compute, str] | None = None  # The latest format to pass a matmul on, and why.


_activity = _Activity()
_formats_used: set[Compute] = set()  # In any block, since a cached trace shows us no matmul.


def asks_for_precision(params: Mapping[str, Any]) -> bool:
    """Returns whether a matmul asks for more than one 16-bit pass."""
    sides = params.get("precision")
    return any(side not in _ORDINARY for side in (sides if type(sides) is tuple else [sides]))


def saw_op(count: int = 1) -> None:
    _activity.ops += count


def saw_matmul(compute: Compute, why_declined: str) -> None:
    """Notes that a format took a matmul, or why it did not."""
    if why_declined:
        _activity.declined = compute, why_declined
    else:
        _formats_used.add(compute)


def saw_eager_attention(policy: Policy) -> None:
    """Warns if a batched matmul runs op by op, where the route that was asked for cannot be had."""
    if policy.attention not in ("auto", "written"):
        warn(
            f"attention={policy.attention!r} takes effect only under jax.jit, so any attention "
            "here runs written out. Use jax.jit(autoprec.autocast(policy)(fn))."
        )


def warn(message: str) -> None:
    """Warns at the nearest line of the user's code."""
    frames = enumerate(inspect.stack(0), start=1)
    level = next((n for n, frame in frames if not _jax.is_internal_file(frame.filename)), 1)
    warnings.warn(message, AutocastWarning, stacklevel=level)


@contextlib.contextmanager
def watching(policy: Policy, *, reported: bool) -> Iterator[None]:
    """Checks one block, if it ends without an exception."""
    setting = jax.config.jax_default_matmul_precision
    if setting not in (None, "default", "bfloat16", *_PRESETS) and policy.compute != "f32":
        warn(
            f"jax.default_matmul_precision is {setting!r}, which gives every matmul an explicit "
            "precision, so autocast leaves them all alone. Unset it, or set it only around the "
            "code that needs it."
        )
    ops, _activity.declined = _activity.ops, None
    yield
    declined, _activity.declined = _activity.declined, None
    if declined and declined[0] not in _formats_used and not reported:
        warn(
            f"No matmul ran in {declined[0]!r}. For the last one, {declined[1]}. "
            "autoprec.explain gives the reason for each."
        )
    unmatched = [key for key, _ in policy.modules if (policy, key) not in MATCHED]
    if unmatched and _activity.ops > ops:
        warn(
            f"The module rule for {', '.join(map(pattern_name, unmatched))} matched nothing. "
            "A path matches whole trailing names, such as 'head' or 'block_*/mlp'; "
            "autoprec.explain lists a model's paths."
        )


def _on_event(event: str, *_: Any, **__: Any) -> None:
    """JAX announces each lowering. Ours happen below our trace, so one above it has escaped."""
    region = CURRENT.value
    if event != _jax.LOWERING_EVENT or region is None or region.policy is None:
        return
    if isinstance(_jax.current_trace(), (_jax.Interceptor, _jax.Recorder)) and not region.report:
        warn(
            "A function was lowered or exported inside an autocast block, which never sees it, so "
            "only its modules are cast. Put autocast inside the transformation, as in "
            "jax.jit(autoprec.autocast(policy)(fn))."
        )


jax.monitoring.register_event_duration_secs_listener(_on_event)
