"""`hk.transform`, with autocast inside."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

import jax

from autoprec._blocks.context import autocast
from autoprec._cast.trees import widen
from autoprec._frameworks.haiku.init import in_float32
from autoprec._policy import late
from autoprec._policy.policy import OFF, PolicyLike, read_policy

# Haiku is imported on first use, because it imports Flax too where that is installed.
if TYPE_CHECKING:
    import haiku as hk

    T = TypeVar(
        "T",
        hk.Transformed,
        hk.TransformedWithState,
        hk.MultiTransformed,
        hk.MultiTransformedWithState,
    )


@overload
def transform(f: T, policy: PolicyLike) -> T: ...
@overload
def transform(f: Callable[..., Any], policy: PolicyLike) -> hk.Transformed: ...
@overload
def transform(*, policy: PolicyLike) -> Callable[[Callable[..., Any]], hk.Transformed]: ...
def transform(f: Any = None, policy: PolicyLike | None = None) -> Any:
    """Returns Haiku's `init` and `apply` for `f`, with `apply` running under `policy`.

    Parameters have the names, values and dtypes that `hk.transform` gives them, unless the
    policy has a `param_dtype`. Its `output_dtype` applies to what `f` returns.

    Args:
        f: A function that uses Haiku modules, or the result of `hk.transform`,
            `hk.multi_transform`, their `_with_state` forms or `hk.without_apply_rng`. One that
            is already transformed keeps its kind and its signatures. Leave it out to get a
            decorator.
        policy: Anything that `get_policy` accepts. A flag is read when `init` or `apply` runs.

    >>> import autoprec, haiku as hk, jax, jax.numpy as jnp
    >>> @autoprec.transform(policy="bf16")
    ... def model(x):
    ...     return hk.nets.MLP([8, 2])(x)
    >>> params = model.init(jax.random.key(0), jnp.ones((4, 8)))
    >>> model.apply(params, None, jnp.ones((4, 8))).dtype
    dtype('float32')
    """
    return _transformed(f, policy, with_state=False)


@overload
def transform_with_state(f: T, policy: PolicyLike) -> T: ...
@overload
def transform_with_state(f: Callable[..., Any], policy: PolicyLike) -> hk.TransformedWithState: ...
@overload
def transform_with_state(
    *, policy: PolicyLike
) -> Callable[[Callable[..., Any]], hk.TransformedWithState]: ...
def transform_with_state(f: Any = None, policy: PolicyLike | None = None) -> Any:
    """Like `transform`, for a function that has state, such as `hk.BatchNorm`'s.

    Running statistics are float32 even when the model, or the state passed to `apply`, is
    16-bit. `output_dtype` never applies to state.

    >>> import autoprec, haiku as hk, jax, jax.numpy as jnp
    >>> def forward(x):
    ...     return hk.BatchNorm(True, True, 0.999)(x, is_training=True)
    >>> model = autoprec.transform_with_state(forward, "bf16")
    >>> params, state = model.init(jax.random.key(0), jnp.ones((4, 8), jnp.bfloat16))
    >>> state["batch_norm/~/mean_ema"]["average"].dtype
    dtype('float32')
    """
    return _transformed(f, policy, with_state=True)


def is_statistics(bundle: Any) -> bool:
    """Returns whether one module's state is that of a moving average or of a spectral norm."""
    kinds = {"counter", "hidden", "average"}, {"u0", "sigma"}
    return isinstance(bundle, Mapping) and any(names <= bundle.keys() for names in kinds)


def _transformed(f: Any, policy: PolicyLike | None, *, with_state: bool) -> Any:
    if policy is None:
        name = "autoprec.transform" + "_with_state" * with_state
        raise TypeError(
            f"{name} needs a policy. Write {name}(f, 'bf16'), or as a decorator "
            f"@{name}(policy='bf16')."
        )
    checked = policy if late.is_late(policy) else read_policy(policy)  # autocast reads a flag.
    wrap = functools.partial(_under_autocast, policy=checked, with_state=with_state)
    return wrap if f is None else wrap(f)


def _under_autocast(f: Any, policy: PolicyLike, *, with_state: bool) -> Any:
    import haiku as hk

    stateful = (hk.TransformedWithState, hk.MultiTransformedWithState)
    if not isinstance(f, (hk.Transformed, hk.MultiTransformed, *stateful)):
        if not callable(f) or (hasattr(f, "init") and hasattr(f, "apply")):
            raise TypeError(
                f"A {type(f).__name__} is neither a function that uses Haiku modules nor a "
                "transformed one. For other models, wrap the function that applies them with "
                "autoprec.autocast(policy)."
            )
        f = hk.transform_with_state(f) if with_state else hk.transform(f)
    wrap = _wrap_apply_with_state if isinstance(f, stateful) else _wrap_apply
    apply = jax.tree.map(lambda fn: wrap(fn, policy), f.apply)
    return f._replace(init=_wrap_init(f.init, policy), apply=apply)


def _wrap_apply(apply: Callable[..., Any], policy: PolicyLike) -> Callable[..., Any]:
    return functools.wraps(apply)(autocast(policy)(apply))  # Haiku reads its own attributes.


def _wrap_init(init: Callable[..., Any], policy: PolicyLike) -> Callable[..., Any]:
    @functools.wraps(init)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        def variables() -> tuple[None, Any]:
            with in_float32():
                return None, init(*args, **kwargs)

        return _cast_first(variables, policy)[1]

    return wrapped


def _wrap_apply_with_state(apply: Callable[..., Any], policy: PolicyLike) -> Callable[..., Any]:
    @functools.wraps(apply)
    def wrapped(params: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        # State that is no mapping is None, or Haiku's to complain about.
        if isinstance(state, Mapping) and read_policy(policy).compute != OFF:
            # A 16-bit checkpoint's running statistics become float32.
            state = {name: widen(x) if is_statistics(x) else x for name, x in state.items()}
        return _cast_first(lambda: apply(params, state, *args, **kwargs), policy)

    return wrapped


def _cast_first(fn: Callable[[], tuple[Any, Any]], policy: PolicyLike) -> tuple[Any, Any]:
    """Runs `fn` under autocast, hiding its second result from the policy's `output_dtype`."""
    second = None

    def first() -> Any:
        nonlocal second
        out, second = fn()
        return out

    return autocast(policy)(first)(), second
