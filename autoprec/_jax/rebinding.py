"""Binds a call again, with a Python function in place of each of its programs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec._jax.jaxprs import called
from autoprec._jax.ops import CHECKPOINT
from autoprec._jax.types import Atom, Eqn
from autoprec._jax.walker import Body, entered

Stepped: TypeAlias = tuple[Any, Any]  # Results, and a state.
Run: TypeAlias = Callable[..., Stepped]


def to_run(eqn: Eqn) -> list[Body]:
    """Like `entered`, for an interpreter: any call has a program, which holds its constants."""
    if eqn.primitive.name in ("scan", "while", "cond"):
        return entered(eqn)
    return [Body(called(eqn), range(len(eqn.invars)))]


def can_rebind(eqn: Eqn) -> bool:
    """`lax` cannot spell a choice by platform again, nor a loop whose predicate `vmap` batched."""
    if eqn.primitive.name == "while":
        return not eqn.params["cond_jaxpr"].out_avals[0].shape
    return eqn.primitive.name in _CALLS and eqn.params.get("branches_platforms") is None


def rebind(eqn: Eqn, runs: Sequence[Run], operands: Sequence[Any], state: Any = None) -> Stepped:
    """Returns the results of a loop, branch, checkpoint or `shard_map`, and the last state.

    Args:
        eqn: The call.
        runs: For each body of `to_run(eqn)`, a function from its inputs and the state to its
            results and the next state. A scan's also gets the index of its row.
        operands: Each may be a pytree of arrays of its rank, which are cut as it is or broadcast.
        state: A pytree that loops carry, and that every device has whole.
    """
    return _CALLS[eqn.primitive.name](eqn, runs, operands, state)


def jit_shardings(eqn: Eqn) -> list[list[jax.sharding.Sharding | None]]:
    """Returns the shardings of a jit's operands and of its results, with None where it is free."""
    return [
        [x if isinstance(x, jax.sharding.Sharding) else None for x in eqn.params[name]]
        for name in ("in_shardings", "out_shardings")
    ]


def mapped_axes(eqn: Eqn) -> dict[Any, int]:
    """Returns the size of each mesh axis that an op maps its program over, if it is a shard_map."""
    if eqn.primitive.name != "shard_map":
        return {}
    sizes = eqn.params["mesh"].shape.items()
    return {name: size for name, size in sizes if name in eqn.params["newly_manual_axes"]}


def _scan(eqn: Eqn, runs: Sequence[Run], operands: Sequence[Any], state: Any) -> Stepped:
    consts, start, stacks = entered(eqn)[0].split(operands)
    length = eqn.params["length"]

    def stacked(x: Any) -> Any:
        return x if x.shape[0] == length else jnp.broadcast_to(x, (length, *x.shape[1:]))

    def step(before: Stepped, taken: Any) -> tuple[Stepped, Sequence[Any]]:
        (carry, state), (rows, index) = before, taken
        results, state = runs[0]([*consts, *carry, *rows], state, index)
        return (results[: len(carry)], state), results[len(carry) :]

    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    taken = jax.tree.map(stacked, stacks), jnp.arange(length)
    (carry, state), results = lax.scan(step, (start, state), taken, **options)
    return [*carry, *results], state


def _while(eqn: Eqn, runs: Sequence[Run], operands: Sequence[Any], state: Any) -> Stepped:
    (consts, start, _), (bounds, _, _) = (body.split(operands) for body in entered(eqn))
    step, test = runs
    return lax.while_loop(
        lambda now: test([*bounds, *now[0]], now[1])[0][0],
        lambda now: step([*consts, *now[0]], now[1]),
        (start, state),
    )


def _cond(eqn: Eqn, runs: Sequence[Run], operands: Sequence[Any], state: Any) -> Stepped:
    return lax.switch(operands[0], [lambda run=run: run(operands[1:], state) for run in runs])


def _checkpoint(eqn: Eqn, runs: Sequence[Run], operands: Sequence[Any], state: Any) -> Stepped:
    options = {
        "policy": eqn.params["policy"],
        "prevent_cse": bool(np.any(eqn.params["prevent_cse"])),
    }
    return jax.checkpoint(lambda: runs[0](operands, state), **options)()


def _shard_map(eqn: Eqn, runs: Sequence[Run], operands: Sequence[Any], state: Any) -> Stepped:
    def specs(operand: Any, atom: Atom, spec: jax.P) -> Any:
        def fitted(x: Any) -> jax.P:  # An axis that is broadcast has nothing to split.
            axes = zip(spec, np.shape(x), atom.aval.shape, strict=False)
            return spec.update(partitions=[None if n == 1 < whole else x for x, n, whole in axes])

        return spec if jax.tree_util.all_leaves([operand]) else jax.tree.map(fitted, operand)

    return jax.shard_map(
        runs[0],
        mesh=eqn.params["mesh"],
        in_specs=(list(map(specs, operands, eqn.invars, eqn.params["in_specs"])), jax.P()),
        out_specs=(list(eqn.params["out_specs"]), jax.P()),
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )(list(operands), state)


_CALLS = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    CHECKPOINT: _checkpoint,
    "shard_map": _shard_map,
}
