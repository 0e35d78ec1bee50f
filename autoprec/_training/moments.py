"""Which arrays of an optimizer's state can be stored in bfloat16.

Averages of gradients can, since noise of 0.4% in them is noise of 0.4% in a step. Copies of the
weights cannot: optimizers subtract one from another, and that noise is far larger than a step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from autoprec._jax import jaxprs
from autoprec._policy.dtypes import F32
from autoprec._training.arrays import trained_part

# These hold moments even if what comes before them, such as an L2 penalty, has read the weights.
_MOMENTS = (
    optax.TraceState,
    optax.FactoredState,
    optax.ScaleByAdaDeltaState,
    optax.ScaleByAdamState,
    optax.ScaleByAmsgradState,
    optax.ScaleByBeliefState,
    optax.ScaleByLionState,
    optax.ScaleByNovogradState,
    optax.ScaleByRmsState,
    optax.ScaleByRssState,
    optax.ScaleByRStdDevState,
)
# These hold none, though they are computed from gradients alone.
_EXACT = (
    optax.ScaleByLBFGSState,  # Takes differences of successive gradients.
    optax.ScaleByBacktrackingLinesearchState,  # Keep a gradient for the next step to use.
    optax.ScaleByZoomLinesearchState,
    optax.contrib.COCOBState,  # Rebuild the weights from sums that never decay.
    optax.contrib.MadgradState,
)


def find(inner: optax.GradientTransformationExtraArgs, params: Any, state: Any) -> Any:
    """Returns a tree of bools that marks the moments in `state`, which is `inner.init(params)`."""
    # Counts, hyperparameters and factored statistics are small, and stay as they are.
    shapes = {path: jnp.shape(x) for path, x in jax.tree.leaves_with_path(trained_part(params))}

    def is_of_a_parameter(path: Any, x: Any) -> bool:
        own = (shapes.get(path[i:]) for i in range(len(path) + 1))
        return bool(jnp.shape(x)) and jnp.shape(x) in own and x.dtype == F32

    verdicts: list[bool | None] = []
    nodes = jax.tree.leaves_with_path(state, lambda node: isinstance(node, _MOMENTS + _EXACT))
    for place, node in nodes:
        known = isinstance(node, _MOMENTS) if isinstance(node, _MOMENTS + _EXACT) else None
        leaves = jax.tree.leaves_with_path(node)
        verdicts += [is_of_a_parameter((*place, *path), x) and known for path, x in leaves]
    if None in verdicts:
        found = _of_gradients_alone(inner, params, len(verdicts))
        verdicts = [own if v is None else v for v, own in zip(verdicts, found, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(state), verdicts)


def _of_gradients_alone(inner: Any, params: Any, count: int) -> list[bool]:
    """Returns, for each array of the state, whether the first step makes it of no weight."""

    def start(params: Any, grads: Any) -> Any:
        return inner.init(params)

    def step(params: Any, grads: Any) -> Any:
        return inner.update(grads, inner.init(params), params, value=jnp.zeros((), F32))[1]

    grads = trained_part(params)
    marked = [True] * len(jax.tree.leaves(params)) + [False] * len(jax.tree.leaves(grads))
    try:
        programs = [jax.make_jaxpr(fn)(params, grads) for fn in (start, step)]
        found = [jaxprs.dependent_outputs(program, marked) for program in programs]
        moved = jaxprs.dependent_outputs(programs[1], [not x for x in marked])
        return [moves and not any(copies) for moves, *copies in zip(moved, *found, strict=True)]
    except Exception:  # `update` needs more than we can give it here, so nothing is known.
        return [False] * count
