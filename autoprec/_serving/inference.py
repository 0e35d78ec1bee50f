"""`for_inference`: a function and its weights, ready to serve."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoprec._blocks.context import autocast
from autoprec._cast.misses import warn
from autoprec._cast.region import CURRENT
from autoprec._formats.int8 import to_int8
from autoprec._formats.operands import largest
from autoprec._formats.scaling import to_fp8
from autoprec._passes.loss_head.planning import FOR_AN_OUTER_BLOCK
from autoprec._policy.dtypes import F32, FP16, FP16_MAX, squash, suggest
from autoprec._policy.fp8 import Scaled
from autoprec._policy.policy import PolicyLike, get_policy
from autoprec._serving import reads, stored, trees

_ROUNDINGS = {
    "int8": to_int8,
    "fp8": lambda x, axes: to_fp8(x, largest(x, axes), Scaled("e4m3")),
}


def for_inference(
    fn: Callable[..., Any], policy: PolicyLike, weights: str | None = None
) -> Callable[..., tuple[Callable[..., Any], Any]]:
    """Returns a function from `(params, *example_args)` to `(serve, weights)`.

    `serve(weights, *args)` gives what `autocast(policy)(fn)(params, *args)` gives, without
    casting the parameters again. Those that only 16-bit matmuls read are stored in 16 bits, and
    so is an embedding that is tied to one. The rest stay as they are. Put `jax.jit` around `serve`.

    The weights are dicts and lists of arrays, laid out and sharded like `params`. Only the shapes
    of `example_args` matter. If `params` holds shapes too, so do the weights.

    Args:
        fn: A pure function whose first argument is the parameters: a pytree, or an NNX or
            Equinox module.
        policy: Anything that `get_policy` accepts.
        weights: `"int8"` or `"fp8"` stores those parameters in 8 bits instead, each as a dict of
            `"values"` and float32 `"scales"`, one for each output channel.

    >>> import autoprec, jax.numpy as jnp
    >>> def model(params, x):
    ...     return x @ params["w"] + params["b"]
    >>> params, x = {"w": jnp.eye(8), "b": jnp.ones(8)}, jnp.ones((1, 8))
    >>> serve, weights = autoprec.for_inference(model, "bf16")(params, x)
    >>> weights["w"].dtype, weights["b"].dtype, serve(weights, x).dtype
    (dtype(bfloat16), dtype('float32'), dtype('float32'))
    """
    policy, bits = get_policy(policy), _rounding(weights)
    cast_fn = autocast(policy)(fn)

    def prepare(params: Any, /, *example_args: Any, **example_kwargs: Any) -> tuple[Any, Any]:
        arrays, outline = trees.split(params)
        if not arrays:
            raise TypeError(
                f"for_inference found no array in the parameters, a {type(params).__name__}. Pass "
                "them first, as a pytree or as an NNX or Equinox module."
            )
        program, _, _ = _trace(cast_fn, outline, arrays, example_args, example_kwargs)
        forms = [
            form if form and reads.holds_at_any_batch_size(form, policy) else None
            for form in reads.forms(program, len(arrays))
        ]
        if not any(forms) and (bits or policy.compute_dtype != F32):
            warn(
                f"for_inference left every parameter as it is: under {policy}, none is read by "
                "16-bit matmuls alone. autoprec.explain shows what each matmul runs in."
            )
        for path, x, form in zip(outline.paths, arrays, forms, strict=True):
            if form and form.dtype == FP16:
                _check_range(x, trees.name(path))
        saved = [_store(x, form, bits) for x, form in zip(arrays, forms, strict=True)]
        # `serve` must hold no array, so that the caller can free the wide parameters.
        dtypes = [aval.dtype for aval in program.in_avals[: len(arrays)]]
        serve = _server(cast_fn, outline, dtypes, forms, trees.Schema(outline.paths, saved))
        return serve, trees.plain(outline, saved)

    return prepare


def _server(
    fn: Callable[..., Any],
    outline: trees.Outline,
    dtypes: Sequence[np.dtype],
    forms: Sequence[reads.Form | None],
    schema: trees.Schema,
) -> Callable[..., Any]:
    def serve(weights: Any, /, *args: Any, **kwargs: Any) -> Any:
        operands, shapes = [], []
        for x, dtype, form in zip(schema.read(weights), dtypes, forms, strict=True):
            values, scales = (x["values"], x["scales"]) if isinstance(x, dict) else (x, None)
            operands.append(
                stored.Stored(jnp.asarray(values), scales, form.dtype, dtype) if form else x
            )
            shapes.append(jax.typeof(values).update(dtype=dtype))
        program, others, results = _trace(fn, outline, shapes, args, kwargs)
        if wide := reads.read_wider(program, forms):
            raise ValueError(
                f"With these arguments {trees.name(outline.paths[wide[0]])} is read in more than "
                "the 16 bits that are stored, so the result would differ from autocast's. Keep it "
                "wide with a module rule, or give for_inference these arguments as the example."
            )
        if CURRENT.value and CURRENT.value.policy and not CURRENT.value.eager:
            # The block around this call may hold a loss, so it decides how a large head runs.
            token = FOR_AN_OUTER_BLOCK.set(True)
            try:
                program, others, results = _trace(fn, outline, shapes, args, kwargs)
            finally:
                FOR_AN_OUTER_BLOCK.reset(token)
        return results.fill(stored.run(program, *operands, *others))

    return serve


def _trace(
    fn: Callable[..., Any], outline: trees.Outline, params: Sequence[Any], args: Any, kwargs: Any
) -> tuple[Any, list[Any], trees.Outline]:
    """Returns `fn`'s jaxpr, its operands after the parameters, and the outline of its results."""
    others, arguments = trees.split({"args": args, "kwargs": kwargs})
    results = []

    def flat(params: list[Any], others: list[Any]) -> list[Any]:
        model, call = outline.fill(params), arguments.fill(others)
        out, found = trees.split(fn(model, *call["args"], **call["kwargs"]))
        results.append(found)
        _check_unchanged(model, outline, params, out)
        _check_unchanged(call, arguments, others, out)
        return out

    with CURRENT(None):  # Inside a block, its own would leave the casts to that.
        return jax.make_jaxpr(flat)(list(params), others), others, results[0]


def _check_unchanged(tree: Any, outline: trees.Outline, given: list[Any], out: list[Any]) -> None:
    arrays, now = trees.split(tree)
    before, returned = dict(zip(outline.paths, given, strict=True)), set(map(id, out))
    for path, x in zip(now.paths, arrays, strict=True):
        if before.get(path) is not x and id(x) not in returned:
            raise ValueError(
                f"The function changes {trees.name(path)} in place, and serve would lose that "
                "change. Pass state such as a cache as an argument, and return the new state."
            )


def _rounding(weights: Any) -> str | None:
    if weights is None:
        return None
    if isinstance(weights, str) and squash(weights) in _ROUNDINGS:
        return squash(weights)
    shown = repr(weights) if isinstance(weights, str) else f"<{type(weights).__name__}>"
    hint = suggest(weights, _ROUNDINGS) if isinstance(weights, str) else ""
    raise ValueError(
        f"weights={shown} is not a way to store weights.{hint} Use 'int8', 'fp8', or None for the "
        "policy's 16 bits."
    )


def _check_range(x: Any, name: str) -> None:
    if isinstance(x, (jax.ShapeDtypeStruct, jax.core.Tracer)):
        return
    largest = float(jnp.max(jnp.abs(x), initial=0, where=jnp.isfinite(x)))
    if largest > FP16_MAX:
        raise ValueError(
            f"{name} holds a value of {largest:g}, which is infinite in float16. Serve under "
            "'bf16', or give its layer a module rule for 'bf16' or 'f32'."
        )


def _store(x: Any, form: reads.Form | None, bits: str | None) -> Any:
    """Returns one parameter in its form, where it was."""
    if form is None:
        return x
    convert = functools.partial(_convert, dtype=form.dtype, axes=form.summed, bits=bits)
    is_abstract = isinstance(x, jax.ShapeDtypeStruct)
    saved = jax.eval_shape(convert, x) if is_abstract else convert(x)
    sharding = getattr(x, "sharding", None)

    def place(y: Any) -> Any:
        where = sharding
        if isinstance(where, jax.NamedSharding) and y.shape != x.shape:
            spec = (None if i in form.summed else axis for i, axis in enumerate(where.spec))
            where = where.update(spec=jax.P(*spec))
        if is_abstract:
            return jax.ShapeDtypeStruct(y.shape, y.dtype, sharding=where)
        return jax.device_put(y, where) if isinstance(where, jax.NamedSharding) else y

    return jax.tree.map(place, saved)


@functools.partial(jax.jit, static_argnames=("dtype", "axes", "bits"))
def _convert(x: jax.Array, dtype: np.dtype, axes: tuple[int, ...], bits: str | None) -> Any:
    with autocast(enabled=False):
        if bits is None or not axes:  # With no axis to share it, each value would need a scale.
            return x.astype(dtype)
        return dict(zip(("values", "scales"), _ROUNDINGS[bits](x.astype(F32), axes), strict=True))
