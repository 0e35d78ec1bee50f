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
    shapes = {jnp.shape(leaf) for leaf in jax.tree.leaves(params)} - {()}
    verdicts: list[bool | None] = []
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _MOMENTS + _EXACT)):
        known = isinstance(node, _MOMENTS) if isinstance(node, _MOMENTS + _EXACT) else None
        large = (jnp.shape(x) in shapes and x.dtype == F32 for x in jax.tree.leaves(node))
        verdicts += [known if is_large else False for is_large in large]
    if None in verdicts:
        copies = _computed_from_weights(inner, params, len(verdicts))
        verdicts = [not copy if v is None else v for v, copy in zip(verdicts, copies, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(state), verdicts)


def _computed_from_weights(inner: Any, params: Any, count: int) -> list[bool]:
    """Returns, for each array of the state, whether `init` or the first `update` makes it so."""

    def start(params: Any, grads: Any) -> Any:
        return inner.init(params)

    def step(params: Any, grads: Any) -> Any:
        return inner.update(grads, inner.init(params), params, value=jnp.zeros((), F32))[1]

    grads = trained_part(params)
    marked = [True] * len(jax.tree.leaves(params)) + [False] * len(jax.tree.leaves(grads))
    try:
        programs = [jax.make_jaxpr(fn)(params, grads) for fn in (start, step)]
        found = [jaxprs.dependent_outputs(program, marked) for program in programs]
        return [first or second for first, second in zip(*found, strict=True)]
    except Exception:  # `update` needs more than we can give it here, so nothing is known.
        return [True] * count
