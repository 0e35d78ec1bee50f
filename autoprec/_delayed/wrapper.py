"""`delayed_scaling`: the history of maxima that delayed FP8 recipes scale by."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from autoprec._cast.trees import split_arrays
from autoprec._delayed.origins import Origin, each_matmul, find_steps
from autoprec._delayed.replay import Maxima, Replay, Result
from autoprec._jax import Array
from autoprec._policy.dtypes import F32
from autoprec._policy.fp8 import ROLES
from autoprec._training.arrays import find_nodes
from autoprec._training.progress import Progress
from autoprec._training.state import find_progress

State: TypeAlias = dict[str, dict[str, jax.Array]]


class delayed_scaling:
    """Wraps a gradient function so that its delayed FP8 matmuls read and extend their history.

    `init(*args, **kwargs)` returns an empty state, from shapes alone. Calling the wrapper with
    `(state, *args, **kwargs)` returns `(fun(*args, **kwargs), new_state)`. Call it under
    `jax.jit`, since each call traces `fun`.

    The state is a dict, `{weight's path: {role: float32[history]}}`, newest entry first, with a
    leading axis for scanned layers. An entry is the largest magnitude over every use, micro-batch
    and device. A role with no history yet is scaled dynamically. A call that overflows returns
    the state that it got. If the arguments hold the state of `autoprec.optimizer`, gradients are
    recorded without its loss scale.

    Args:
        fun: A pure function that takes a gradient, such as `autoprec.value_and_grad(loss_fn)`
            or `jax.grad(loss_fn)`, with `loss_fn` under a recipe that sets `Scaled(history=...)`.

    >>> import autoprec, jax, jax.numpy as jnp
    >>> recipe = autoprec.FP8(inputs=autoprec.Scaled("e4m3", history=3), min_size=0)
    >>> loss_fn = autoprec.autocast(recipe)(lambda params, x: (x @ params["w"]).sum())
    >>> grad_fn = autoprec.delayed_scaling(jax.grad(loss_fn))
    >>> params, x = {"w": jnp.eye(4)}, jnp.full((2, 4), 5.0)
    >>> grads, state = jax.jit(grad_fn)(grad_fn.init(params, x), params, x)
    >>> state
    {'0/w': {'inputs': Array([5., 0., 0.], dtype=float32)}}
    """

    def __init__(self, fun: Callable[..., Any]) -> None:
        if not callable(fun):
            raise TypeError(
                f"{fun!r} is not a function. Pass the gradient function, without calling it."
            )
        self._fun = fun

    def init(self, /, *args: Any, **kwargs: Any) -> State:
        """Returns the state before any step. The arguments may be `jax.ShapeDtypeStruct`s."""
        state: State = {}
        for (key, role), shape in _Gradient(self._fun, args, kwargs).shapes().items():
            state.setdefault(key, {})[role] = jnp.zeros(shape, F32)
        return state

    def __call__(self, state: State, /, *args: Any, **kwargs: Any) -> tuple[Any, State]:
        """Returns the function's result and the new state."""
        _check_is_state(state)
        gradient = _Gradient(self._fun, args, kwargs)
        histories = {
            entry: _history(state, *entry, shape) for entry, shape in gradient.shapes().items()
        }
        loss_scale = _loss_scale((args, kwargs))
        units = {entry: loss_scale if entry[1] == "gradients" else 1.0 for entry in histories}

        output, seen = gradient.run({e: h.max(-1) * units[e] for e, h in histories.items()})

        # After an overflow, even the finite maxima may be nonsense.
        finite = jnp.all(jnp.array([jnp.isfinite(x).all() for x in seen.values()]))
        new_state = {key: dict(roles) for key, roles in state.items()}
        for (key, role), history in histories.items():
            latest = (seen[key, role] / units[key, role])[..., None]
            extended = jnp.concatenate([latest, history[..., :-1]], axis=-1)
            # A zero says nothing about the size of what comes next: the layer may not have run.
            new_state[key][role] = jnp.where(finite & (latest > 0), extended, history)
        return output, new_state


class _Gradient:
    """One call of a function, as a jaxpr. Leaves that are not arrays stay out of it."""

    def __init__(self, fun: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]):
        paths, self._inputs, join = split_arrays((args, kwargs))

        def flat_fun(*arrays: Array) -> list[Any]:
            args, kwargs = join(arrays)
            _, outputs, self._join_outputs = split_arrays(fun(*args, **kwargs))
            return outputs

        self._jaxpr = jax.make_jaxpr(flat_fun)(*self._inputs)
        names = [jax.tree_util.keystr(path[1:], simple=True, separator="/") for path in paths]
        self._steps, _ = find_steps(self._jaxpr, list(map(Origin, names)), (), self._jaxpr.consts)

    def shapes(self) -> dict[tuple[str, str], tuple[int, ...]]:
        """Returns the shape of the history for each layer and role."""
        shapes: dict[tuple[str, str], tuple[int, ...]] = {}
        for matmul in each_matmul(self._steps):
            for side, entry in matmul.entries().items():
                shape = (*matmul.layers, matmul.rule.history_lengths()[side])
                shapes[entry] = max(shape, shapes.get(entry, shape))
        return shapes

    def run(self, past: Maxima) -> tuple[Any, Maxima]:
        """Returns the function's result, and the maxima that it saw."""
        forward = (matmul for matmul in each_matmul(self._steps) if not matmul.rule.is_backward)
        seen_forward = frozenset(entry for matmul in forward for entry in matmul.entries().values())
        inputs = _refuse_derivatives(self._inputs) if past else self._inputs

        def replay(may_be_empty: bool) -> Result:
            return Replay(past, may_be_empty, seen_forward).run(self._jaxpr, self._steps, inputs)

        if past:
            # Delayed scaling pays because a cast need not wait for its tensor's maximum. So the
            # program that can fall back on that maximum is a separate one, for the first steps.
            is_empty = jnp.any(jnp.array([(x <= 0).any() for x in past.values()]))
            arrays, seen = lax.cond(is_empty, lambda: replay(True), lambda: replay(False))
        else:
            arrays, seen = replay(False)
        return self._join_outputs(arrays), seen


def _loss_scale(arguments: Any) -> Any:
    if not find_nodes(arguments, Progress):
        return 1.0
    return find_progress(arguments[1].get("opt_state", arguments)).loss_scale


def _check_is_state(state: Any) -> None:
    def is_entry(roles: Any) -> bool:
        return isinstance(roles, Mapping) and set(roles) <= set(ROLES)

    if not isinstance(state, Mapping) or not all(map(is_entry, state.values())):
        raise TypeError(
            f"The first argument is a {type(state).__name__} that is not a delayed scaling state. "
            "Make one with state = grad_fn.init(*args), then call grad_fn(state, *args)."
        )


def _history(state: State, key: str, role: str, shape: tuple[int, ...]) -> jax.Array:
    history = state.get(key, {}).get(role)
    if history is None or history.shape != shape:
        found = "none" if history is None else f"one of shape {history.shape}"
        raise ValueError(
            f"The {role} of the layer {key!r} need a history of shape {shape}, but the state has "
            f"{found}. Call init again after changing the model, the recipe or the arguments."
        )
    return jnp.asarray(history, F32)


@jax.custom_jvp
def _refuse_derivatives(inputs: Any) -> Any:
    return inputs


@_refuse_derivatives.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise ValueError(
        "delayed_scaling is being differentiated, so it cannot see the backward pass. Put it "
        "outside: autoprec.delayed_scaling(jax.grad(loss_fn))."
    )
