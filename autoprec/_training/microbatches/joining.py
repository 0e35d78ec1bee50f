"""Makes the mean over micro-batches equal the loss of the joined batch, or says why it cannot.

A sum over the rows is shared out among the parts. So is each count that the loss divides by: every
part gets the whole batch's count of tokens, over the number of parts, in place of its own.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from autoprec import _jax
from autoprec._blocks import context, kernels
from autoprec._cast.trees import split_arrays
from autoprec._facts.rows import Rows, Share, UnlikeError
from autoprec._jax import AnyJaxpr, Some
from autoprec._policy.policy import Policy
from autoprec._training.arrays import as_written
from autoprec._training.microbatches import counts
from autoprec._training.microbatches.batch import Batch, Step


def joined(step: Step, loss_fn: Callable[..., Any], batch: Batch, state: Any) -> Step:
    """Returns a step whose losses and gradients have those of the whole batch as their mean."""
    learned = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, batch.learned)
    try:
        once, twice = (_plain_loss(loss_fn, batch, learned, times) for times in (1, 2))
    except Exception as error:
        step(state, batch.part(jnp.int32(0)))  # Lets any other mistake speak for itself.
        raise counts.refusal("it cannot be traced on a batch of another size") from error
    try:
        rows = Rows(once, twice, batch.rows, batch.count)
    except UnlikeError:
        raise counts.refusal("its ops change with the size of the batch") from None
    ops, arrays = _jax.split_closed(once)[0], len(batch.split)
    given = [Share(data=True)] * arrays + [Share(learned=True)] * (len(ops.invars) - arrays)
    shares = rows.facts(once, given)
    loss = next((shares[x] for x in _jax.variables(ops.outvars)), Share())
    if flaw := _flaw(loss):
        raise counts.refusal(flaw)
    if loss.counts:
        step = counts.with_whole(step, state, batch, counts.Plain(once, rows, shares, loss.counts))
    return _times(step, batch.count**loss.degree) if loss.degree else step


def _flaw(loss: Share) -> str:
    if loss.statistic:
        return loss.flaw or f"its {loss.statistic} compares each row with a mean over all of them"
    if loss.bent:
        return loss.flaw or f"its {loss.bent} is not linear in a sum over the rows"
    return loss.flaw or max((count.flaw for count in loss.counts), default="")


def _plain_loss(loss_fn: Callable[..., Any], batch: Batch, learned: Any, times: int) -> AnyJaxpr:
    """Returns the loss without rewrites, on `times` the rows. The batch's arrays come first."""
    _, parameters, join = split_arrays(learned)

    def loss(part: Some, parameters: Any) -> Any:
        return loss_fn(*_jax.swapped(batch.arguments(part), join(parameters)))

    def longer(x: Any) -> Any:
        aval = jax.typeof(x)
        return aval.update(shape=(times * len(x), *x.shape[1:])) if batch.has_rows(x) else aval

    with context.reporting(override=_plain), kernels.UNCAST(True):
        traced = jax.make_jaxpr(loss)(jax.tree.map(longer, batch.split), parameters)
    return _jax.inlined(traced, _body, lines=True)


def _plain(policy: Policy, depth: int) -> Policy:
    dtypes = {"param_dtype": policy.param_dtype, "output_dtype": policy.output_dtype}
    return Policy("f32", recompute=False, by_use=False, **dtypes)  # type: ignore[arg-type]


def _body(eqn: _jax.Eqn) -> AnyJaxpr | None:
    return eqn.params["jaxpr"] if eqn.primitive.name == _jax.CHECKPOINT else _jax.jit_body(eqn)


def _times(step: Step, factor: float) -> Step:
    """A loss that is a sum grows with the batch, so its parts add up."""

    def scaled(state: Any, part: Some) -> Any:
        state, (loss, aux, grads) = step(state, part)
        with as_written():
            loss, grads = jax.tree.map(lambda x: x * factor, (loss, grads))
        return state, (loss, aux, grads)

    return scaled
