"""`adopt`: carries a run over from another optimizer's state.

Both states are walked together by the names of their parts, so the old one may also be the nested
dicts and lists that Orbax restores when it has no target.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from autoprec._jax import is_tracer
from autoprec._training import blocks, nnx_modules, owed, replicas, thawing
from autoprec._training.arrays import as_written, find_nodes
from autoprec._training.loss_scale import reached
from autoprec._training.progress import Progress
from autoprec._training.state import OptimizerState
from autoprec._training.storage import packed_like
from autoprec._training.transformation import Start, recording_starts

# Optax's wrappers whose job `autoprec.optimizer` does, and the field that holds what they wrap.
_WRAPPERS = {
    optax.MultiStepsState: "inner_opt_state",
    optax.ApplyIfFiniteState: "inner_state",
    optax.MaskedState: "inner_state",
}
_ABSENT = object()


class _OtherShape(ValueError):
    """An array of the old state is not shaped like the new one's."""


def adopt(
    tx: optax.GradientTransformation,
    old_state: Any,
    params: optax.Params,
    *,
    loss_scale: Any = None,
) -> Any:
    """Returns a state for `tx` that continues the run of `old_state`. Call it outside `jit`.

    It keeps the moments, the step count and a dynamic loss scale, in the dtypes and shardings of
    `tx.init(params)`. A leaf that `trainable=` now freezes loses its moments. One that was frozen
    starts from fresh ones, and Adam's count restarts for it. Remainders are kept where both
    optimizers have them, and the first update adds them to weights that are now float32.

    Args:
        tx: The result of `autoprec.optimizer`, or an Optax chain that holds one.
        old_state: The state of the same inner optimizer, either plain or in an
            `autoprec.optimizer` with any settings. It may have `pmap`'s leading axis of devices.
        params: The parameters, in the dtypes that they have from now on. If they have that axis
            too, so has the result, which is then on the host.
        loss_scale: The scale that the old run kept beside its state: jmp's, or a number. A
            dynamic scale goes on from it.

    Raises:
        ValueError: Naming the leaf, if part of the run would be lost: a half-filled window, or
            an array that the two states do not share.

    >>> import autoprec, jax.numpy as jnp, optax
    >>> adam, w = optax.adam(0.1), jnp.ones(2)
    >>> _, plain = adam.update(jnp.ones(2), adam.init(w))
    >>> opt_state = autoprec.adopt(autoprec.optimizer(adam, "fp16", accumulate=4), plain, w)
    >>> print(autoprec.stats(opt_state).applied, opt_state.inner[0].mu)
    1 [0.1 0.1]
    """
    if any(map(is_tracer, jax.tree.leaves(old_state))):
        raise TypeError("adopt checks the values in old_state, so call it outside jit.")
    scale = None if loss_scale is None else reached(loss_scale)

    def adopted(old: Any, params: Any) -> Any:
        state = _adopted(tx, old, params)
        return state if scale is None else _with_scale(state, *scale)

    def each(olds: Sequence[Any], copies: Sequence[Any]) -> Any:
        return replicas.join([jax.device_get(adopted(*x)) for x in zip(olds, copies, strict=True)])

    try:
        state = adopted(old_state, params)
        # With no count in the old state, as in SGD's, only the parameters' values can tell.
        has_scalars = not all(map(np.ndim, jax.tree.leaves(old_state)))
        copies = [] if has_scalars else replicas.copies(params)
        if not copies:
            return state
        return each(replicas.split(old_state) or [old_state] * len(copies), copies)
    except _OtherShape as error:
        problem, olds = str(error), replicas.split(old_state)
    if olds and len(copies := replicas.split(params)) == len(olds):
        with contextlib.suppress(_OtherShape):
            return each(olds, copies)
    if olds:
        with contextlib.suppress(_OtherShape):
            state = adopted(olds[0], params)
            if replicas.agree(olds):
                return state
            problem = (
                f"Cannot adopt this state: its {len(olds)} replicas differ, so all but one would "
                "be lost. Pass parameters with the same leading axis, or choose one replica."
            )
    raise ValueError(problem)


def _with_scale(state: Any, scale: jax.Array, streak: jax.Array) -> Any:
    def resumed(node: Any) -> Any:
        if not isinstance(node, Progress):
            return node
        return node.continuing(node._replace(loss_scale=scale, growth_streak=streak))

    with as_written():
        return jax.tree.map(resumed, state, is_leaf=lambda node: isinstance(node, Progress))


def _adopted(tx: optax.GradientTransformation, old_state: Any, params: optax.Params) -> Any:
    with recording_starts() as starts:
        fresh = tx.init(params) if callable(getattr(tx, "init", None)) else None
    if not find_nodes(fresh, OptimizerState):
        raise TypeError(
            f"adopt got a {type(tx).__name__} that does not come from autoprec.optimizer. "
            "Call adopt(autoprec.optimizer(inner, policy), old_state, params)."
        )
    with as_written():
        return _carry(fresh, blocks.unpacked(nnx_modules.unboxed(old_state)), "old_state", starts)


def _carry(new: Any, old: Any, name: str, starts: Sequence[Start] = ()) -> Any:
    """Returns `old`'s values in the layout of `new`. `name` is where `old` lies."""
    if isinstance(new, OptimizerState):
        start = next(x for x in starts if x.state.progress is new.progress)
        wide = new._replace(inner=blocks.unpacked(new.inner))
        carried = _carry_ours(wide, old, name, start.params)
        inner = thawing.restarted(start.inner, start.params, wide.inner, carried.inner)
        return carried._replace(inner=packed_like(new.inner, inner, 0))
    if nnx_modules.is_variable(new):
        return jax.tree.map(lambda x: _carry(x, old, name), new, is_leaf=lambda x: x is not new)
    if new is None:  # Frozen by trainable=.
        return None
    if old is None or isinstance(old, optax.MaskedNode):
        states = filter(_is_state, jax.tree.leaves(new, is_leaf=_is_state))
        if jax.tree.leaves(list(states)):
            _check_empty(new, name, "is missing")
        return new  # Parameters that were frozen.
    other_kind = type(new) is not type(old)
    if other_kind and (wrapped := _unwrapped(old, name)):
        return _carry(new, *wrapped, starts)
    if old is _ABSENT:
        _check_empty(new, name, "is missing")
        return new
    if _is_leaf(new) and _is_leaf(old):
        return _carry_array(new, old, name)
    if _is_leaf(new) or _is_leaf(old) or (other_kind and _is_state(new) and _is_state(old)):
        _check_empty(old, name, f"has no place in a {type(new).__name__}")
        return _carry(new, _ABSENT, name, starts)
    olds, (news, structure) = _children(old)[0], _children(new)
    for key in sorted(olds.keys() - news.keys()):
        _check_empty(olds[key], f"{name}.{key}", "has no place in the new state")
    parts = (_carry(x, olds.get(key, _ABSENT), f"{name}.{key}", starts) for key, x in news.items())
    return structure.unflatten(parts)


def _carry_ours(new: OptimizerState, old: Any, name: str, params: Any) -> OptimizerState:
    parts = {} if _is_leaf(old) else _children(old)[0]
    if parts.keys() != set(OptimizerState._fields):
        inner = _carry(new.inner, old, name)
        found = optax.tree.get_all_with_path(inner, "count", lambda _, x: np.shape(x) == ())
        found += optax.tree.get_all_with_path(old, "gradient_step")  # That of MultiSteps.
        count = max((int(x) for _, x in found), default=0)
        applied = _carry_array(new.progress.applied, np.int32(count), name)
        return new._replace(inner=inner, progress=new.progress._replace(applied=applied))

    if parts["window"] is not None:
        _check_between_steps(_children(parts["window"])[0]["seen"], f"{name}.window.seen")
    progress: Progress = _carry(new.progress, parts["progress"], f"{name}.progress")
    remainders = dict(_named_leaves(parts["remainders"]))

    def remainder(path: Any, zeros: jax.Array) -> jax.Array:
        key = _name(path)
        return _carry(zeros, remainders.get(key), f"{name}.remainders{key}")

    kept = jax.tree.map_with_path(remainder, new.remainders, is_leaf=nnx_modules.is_variable)
    if due := owed.amounts(dict(_named_leaves(nnx_modules.unboxed(params))), remainders):
        kept = jax.tree.map(lambda _: optax.MaskedNode(), params) if kept is None else kept
        names = (key for key, _ in _named_leaves(nnx_modules.unboxed(params)))
        kept = jax.tree.map(lambda _, x: due.get(next(names), x), params, kept)
    return new._replace(
        progress=new.progress.continuing(progress),
        inner=_carry(new.inner, parts["inner"], f"{name}.inner"),
        remainders=kept,
    )


def _carry_array(new: Any, old: Any, name: str) -> Any:
    have, want = jax.typeof(old), jax.typeof(new)
    kinds = jnp.floating, jnp.integer
    castable = any(jnp.issubdtype(have.dtype, k) and jnp.issubdtype(want.dtype, k) for k in kinds)
    if have.shape != want.shape or not (castable or have.dtype == want.dtype):
        problem = f"is {have.dtype}{list(have.shape)}, not {want.dtype}{list(want.shape)}"
        if have.shape == want.shape[1:] != want.shape:
            problem += ", as if pmap had replicated the parameters alone"
        _refuse(name, problem, ValueError if have.shape == want.shape else _OtherShape)
    array = jnp.array(old, want.dtype)  # A copy, so that donating one state spares the other.
    return jax.device_put(array, new.sharding) if getattr(new, "committed", False) else array


def _unwrapped(old: Any, name: str) -> tuple[Any, str] | None:
    """Returns the state inside one of Optax's wrappers, with its name."""
    if isinstance(old, optax.MultiStepsState):
        _check_between_steps(old.mini_step, f"{name}.mini_step")
    if field := _WRAPPERS.get(type(old)):
        return getattr(old, field), f"{name}.{field}"
    if isinstance(old, optax.PartitionState):
        trained = [key for key, state in old.inner_states.items() if jax.tree.leaves(state)]
        if len(trained) == 1:  # The other groups are frozen.
            return old.inner_states[trained[0]], f"{name}.inner_states.{trained[0]}"
    return None


def _check_between_steps(seen: Any, name: str) -> None:
    if np.any(seen):
        raise ValueError(
            f"Cannot adopt a half-filled window: {name} is {seen}, and those micro-batches would "
            "be lost. Finish the window with the old optimizer first."
        )


def _check_empty(tree: Any, name: str, problem: str) -> None:
    for path, _ in _named_leaves(tree):
        _refuse(name + path, problem)


def _refuse(name: str, problem: str, kind: type[ValueError] = ValueError) -> None:
    raise kind(
        f"Cannot adopt this state: {name} {problem}. Wrap the Optax optimizer that made it, and "
        "pass the parameters that it trained."
    )


def _children(node: Any) -> tuple[dict[str, Any], Any]:
    """Returns a node's children by name, and the structure that joins them again."""
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return {_name(path)[1:]: child for path, child in pairs}, structure


def _named_leaves(tree: Any) -> list[tuple[str, Any]]:
    return [(_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def _name(path: Any) -> str:
    return "".join(f".{jax.tree_util.keystr((key,), simple=True)}" for key in path)


def _is_leaf(node: Any) -> bool:
    return jax.tree_util.all_leaves([node])


def _is_state(node: Any) -> bool:
    """Returns whether `node` is the state of one of Optax's transformations."""
    return isinstance(node, tuple) and type(node).__module__.startswith("optax.")
