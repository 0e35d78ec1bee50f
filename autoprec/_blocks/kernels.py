"""`cast_inputs`, which gives a kernel narrow operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._blocks.capture import Capture
from autoprec._blocks.context import autocast, current_policy
from autoprec._blocks.eager import OpByOp
from autoprec._cast import marks
from autoprec._cast.region import CURRENT, SCALED, Site
from autoprec._cast.trees import is_float, split_arrays
from autoprec._cast.values import cast
from autoprec._formats.unscaled import with_scaled_gradient
from autoprec._policy.dtypes import BF16, CASTABLE, F32, FP16, FP16_MAX
from autoprec._policy.policy import Policy

_IN_RANGE = marks.labels("fp16_range", "a call with a value beyond 65504 runs in a wider range")
P = ParamSpec("P")
T = TypeVar("T")

_CONTAINERS = (tuple, list, dict)

# Set while a report traces the float32 program: only a kernel that refuses its operands is cast.
UNCAST = jax.make_user_context(False)


def cast_inputs(fn: Callable[P, T]) -> Callable[P, T]:
    """Returns `fn` so that, under autocast, it runs as written on narrow arguments.

    This is for kernels, which autocast cannot enter. Arrays of float32, bfloat16 or float16
    among the arguments, or in their tuples, lists and dicts, are cast to the policy's
    `compute_dtype`. Python scalars, modules and whatever `fn` closes over are not. The results get
    the dtypes that `fn` gives for the arguments as they were passed. If it refuses those, as cuDNN
    refuses float32, its narrow results get the arguments' common dtype. Under fp16, a call with a
    value beyond its range, such as a mask of -1e9, runs in bfloat16. Outside autocast nothing
    changes.

    Args:
        fn: A function without side effects, since it is traced once more to learn those dtypes.

    >>> import autoprec, jax.numpy as jnp
    >>> with autoprec.autocast("bf16"):
    ...     autoprec.cast_inputs(lambda x: x + x)(jnp.float32(1.001))
    Array(2., dtype=float32)
    """
    if not callable(fn):
        raise TypeError(
            f"cast_inputs takes a function, and got a {type(fn).__name__}. Write "
            "cast_inputs(kernel)(*args)."
        )

    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        policy = _policy()
        if policy is None and not UNCAST.value:
            return fn(*args, **kwargs)
        dtype = policy.compute_dtype if policy else BF16
        as_written = autocast(enabled=False)(fn)
        # Flattening any other pytree would copy it, and lose a module's updates.
        leaves, inputs = jax.tree.flatten((args, kwargs), lambda x: not isinstance(x, _CONTAINERS))
        given = {jax.typeof(x).dtype for x in leaves if _is_cast(x)}
        if given <= {dtype}:
            return as_written(*args, **kwargs)
        expected = _result_dtypes(lambda: as_written(*args, **kwargs))
        if UNCAST.value and expected is not None:
            return as_written(*args, **kwargs)

        def call(dtype: np.dtype) -> Any:
            narrow = [cast(jnp.asarray(x), dtype) if _is_cast(x) else x for x in leaves]
            narrow_args, narrow_kwargs = jax.tree.unflatten(inputs, narrow)
            results, tree = jax.tree.flatten(as_written(*narrow_args, **narrow_kwargs))
            common = jnp.result_type(*given)
            own = [common if is_float(x) and x.dtype == dtype else None for x in results]
            pairs = zip(results, own if expected is None else expected, strict=True)
            return jax.tree.unflatten(tree, [x if t is None else cast(x, t) for x, t in pairs])

        if dtype != FP16:
            return call(dtype)
        if not SCALED.value:
            call = functools.partial(_unscaled, call)
        # One that takes only fp16 gets the infinities, as a matmul would.
        ranged = (x for x in (BF16, F32) if _result_dtypes(functools.partial(call, x)) is not None)
        other = next(ranged, None)
        return call(FP16) if other is None else _where_it_fits(leaves, call, other)

    return wrapped


def _unscaled(call: Callable[[np.dtype], T], dtype: np.dtype) -> T:
    """Returns `call(dtype)`, with a scale of its own for a gradient in fp16."""
    joins = []

    def arrays() -> list[Any]:
        _, found, join = split_arrays(call(dtype))
        joins.append(join)
        return found

    if dtype != FP16:
        return call(dtype)
    with autocast(enabled=False):
        results = with_scaled_gradient(arrays)
    return joins[0](results)


def _where_it_fits(leaves: Sequence[Any], call: Callable[[np.dtype], T], other: np.dtype) -> T:
    """Returns `call(FP16)`, or `call(other)` if a finite value would become infinite in fp16."""
    joins = []

    def arrays(dtype: np.dtype) -> list[Any]:
        _, found, join = split_arrays(call(dtype))
        joins.append(join)
        return found

    with autocast(enabled=False):
        sizes = (abs(jax.lax.stop_gradient(x)) for x in leaves if _is_cast(x) and x.dtype != FP16)
        fits = jnp.array([((x <= FP16_MAX) | ~jnp.isfinite(x)).all() for x in sizes]).all()
        with jax.named_scope(_IN_RANGE):
            results = _jax.choose(fits, lambda: arrays(FP16), lambda: arrays(other))
    return joins[0](results)


def _policy() -> Policy | None:
    """Inside a jit or a scan, rules for named scopes would otherwise apply after the trace."""
    if CURRENT.value is None or isinstance(_jax.current_trace(), (Capture, OpByOp)):
        return current_policy()
    return Site(CURRENT.value).descend(_jax.name_stack().stack).region.policy


def _is_cast(leaf: Any) -> bool:
    """A Python scalar that has passed through a jit is a weakly typed one."""
    if not is_float(leaf):
        return False
    aval = jax.typeof(leaf)
    return aval.dtype in CASTABLE and bool(aval.ndim or not aval.weak_type)


def _result_dtypes(call: Callable[[], Any]) -> list[Any] | None:
    """Returns the dtype of each floating-point result, or None if the call cannot be traced."""
    found: list[Any] = []
    try:
        jax.eval_shape(
            lambda: found.extend(x.dtype if is_float(x) else None for x in jax.tree.leaves(call()))
        )
    except Exception:  # Unless the dtypes are the cause, the narrow call raises it again.
        return None
    return found
