"""`value_and_grad`: gradients through the loss scale that the optimizer's state holds."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autoprec._cast.trees import widen
from autoprec._training import coverage, nnx_modules, stuck, unrounded
from autoprec._training.arrays import as_written, check_count
from autoprec._training.microbatches import batch as batching
from autoprec._training.microbatches import joining
from autoprec._training.progress import UnscaledProgress
from autoprec._training.state import find_progress


def value_and_grad(
    fun: Callable[..., Any],
    argnums: Any = 0,
    *,
    has_aux: bool = False,
    microbatches: int = 1,
    batch_argnums: int | Sequence[int] | None = None,
    weight_fn: Callable[..., Any] | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """Returns a function like `jax.value_and_grad(fun)` that differentiates the scaled loss.

    Call it with `opt_state=`, the state of `autoprec.optimizer` or a pytree that holds one. The
    loss and the gradients come back unscaled, in float32 even for 16-bit arguments. An overflow
    shows as inf or NaN, which makes the optimizer skip. It does not autocast `fun`. A loss that
    was computed in float32 and rounded to 16 bits at the end comes back without that rounding.
    While the run is stuck, as `stats` defines that, the loss is NaN.

    Args:
        fun: Returns a scalar loss, or a pair of that and anything else if `has_aux`.
        argnums: Which positional arguments to differentiate. With an `nnx.DiffState` among them,
            this is like `nnx.value_and_grad`: a module's gradient is the `nnx.State` that the
            filter picks, and changes to its other state are kept.
        has_aux: Whether `fun` returns a pair.
        microbatches: Runs `fun` on this many parts of the batch in turn, with the activation
            memory of one, for the loss and the gradients of the whole. A count that the loss
            divides by is taken over the whole batch, and a loss that compares rows is refused.
            Part `i` takes the rows `i::microbatches`, so that a sharded batch stays where it is,
            and its own version of any random key. The auxiliary outputs are each part's own,
            stacked along a new first axis.
        batch_argnums: The positional arguments that hold the batch. By default, all that are
            not differentiated. Keyword arguments and scalars reach each micro-batch whole.
        weight_fn: Takes the arguments of `fun` and returns a micro-batch's weight, such as its
            count of tokens. The result is then the weighted mean of the parts' own losses.

    >>> import autoprec, jax.numpy as jnp, optax
    >>> w = jnp.float16(1)
    >>> opt_state = autoprec.optimizer(optax.sgd(0.1), "fp16").init(w)
    >>> grad_fn = autoprec.value_and_grad(lambda w: w * 2.0**-14 * 2.0**-14)
    >>> _, grad = grad_fn(w, opt_state=opt_state)  # Too small for float16, without the scale.
    >>> print(grad.dtype, grad == 2.0**-28)
    float32 True
    """
    if not callable(fun):
        raise TypeError(f"{fun!r} is not a function. Pass the loss function, without calling it.")
    several = isinstance(argnums, (tuple, list, range))
    specs = list(argnums) if several else [argnums]
    with_nnx = any(map(nnx_modules.is_diff_state, specs))
    positions = [spec.argnum if nnx_modules.is_diff_state(spec) else spec for spec in specs]
    if not all(isinstance(i, numbers.Integral) for i in positions):
        raise TypeError(
            f"argnums={argnums!r} is not the position of an argument. value_and_grad takes no "
            "policy and does not cast; pass it autoprec.autocast(policy)(fun)."
        )
    check_count("microbatches", microbatches, "Pass the number of parts to split a batch into.")

    def unscaled(scale: jax.Array, /, *args: Any, **kwargs: Any) -> tuple[jax.Array, Any, Any]:
        def scaled_loss(*args: Any) -> tuple[jax.Array, tuple[jax.Array, Any]]:
            with coverage.checking(), unrounded.watching() as before_rounding:
                loss, aux = _loss_and_aux(fun(*args, **kwargs), has_aux)
                loss = before_rounding(loss)
            with as_written():
                loss = widen(_checked(loss))
                return loss * scale, (loss, aux)

        if with_nnx:
            grads, (loss, aux) = nnx_modules.grad(scaled_loss, argnums, args)
        else:
            grads, (loss, aux) = jax.grad(scaled_loss, argnums, has_aux=True)(*args)
        with as_written():
            return loss, aux, jax.tree.map(lambda g: g / scale, widen(grads))

    @functools.wraps(fun, updated=())
    def grad_fn(*args: Any, opt_state: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        if opt_state is None:
            raise TypeError(
                "The function from autoprec.value_and_grad got no opt_state, which holds the loss "
                "scale. Pass it by name: grad_fn(params, batch, opt_state=opt_state)."
            )
        if not with_nnx:
            nnx_modules.check_stateless([arg for i, arg in enumerate(args) if i in positions])
        progress = find_progress(opt_state)

        def run(*args: Any) -> tuple[jax.Array, Any, Any]:
            once = functools.partial(unscaled, progress.loss_scale, *args, **kwargs)
            return coverage.run(once, scaled=not isinstance(progress, UnscaledProgress))

        if microbatches == 1:
            loss, aux, grads = run(*args)
        else:
            weigh = None if weight_fn is None else functools.partial(weight_fn, **kwargs)
            modules = nnx_modules.Threaded(args) if with_nnx else batching.Stateless()
            batch = batching.Batch(args, positions, batch_argnums, microbatches, modules.positions)
            trained = tuple(args[i] for i in positions)
            if with_nnx:
                trained = tuple(map(nnx_modules.differentiated, trained, specs))
            like = trained if several else trained[0]

            def step(state: Any, part: Any) -> Any:
                return modules.call(run, state, batch.arguments(part))

            def loss_fn(*args: Any) -> jax.Array:
                return _checked(_loss_and_aux(fun(*args, **kwargs), has_aux)[0])

            each = step if weigh else joining.joined(step, loss_fn, batch, modules.state)
            loss, aux, grads = batching.average(each, weigh, batch, like, modules)
        with as_written():
            loss = stuck.shown_in_loss(loss, progress, alone=not has_aux)
        return ((loss, aux) if has_aux else loss), grads

    del grad_fn.__wrapped__  # Or inspect.signature would hide opt_state.
    return grad_fn


def _loss_and_aux(output: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(output, (tuple, list)) and len(output) == 2):
        raise TypeError(
            f"has_aux=True, but the loss function returned a {type(output).__name__}. "
            "Return a pair (loss, aux)."
        )
    return tuple(output) if has_aux else (output, None)


def _checked(loss: Any) -> jax.Array:
    if isinstance(loss, (tuple, list, dict)):
        raise TypeError(
            f"The loss function returned a {type(loss).__name__} where the loss belongs. "
            "Return a scalar, or return (loss, aux) and pass has_aux=True."
        )
    loss = jnp.asarray(loss)
    if loss.shape != () or not jnp.issubdtype(loss.dtype, jnp.floating):
        raise TypeError(
            f"The loss has the shape {loss.shape} and the dtype {loss.dtype}, but must be one "
            "floating-point number. Take the mean over the batch."
        )
    return loss
