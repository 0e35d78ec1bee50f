"""`for_inference`: a function and its weights, ready to serve."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoprec._blocks.context import autocast
from autoprec._cast.misses import warn
from autoprec._cast.region import CURRENT
from autoprec._passes.loss_head.planning import FOR_AN_OUTER_BLOCK
from autoprec._policy import late
from autoprec._policy.dtypes import F32, FP16, FP16_MAX, squash, suggest
from autoprec._policy.policy import PolicyLike, read_policy
from autoprec._serving import codes, reads, running, trees
from autoprec._serving.converting import Storage

_KINDS = (*codes.BY_CHANNEL, *codes.LEVELS)


def for_inference(
    fn: Callable[..., Any], policy: PolicyLike, weights: str | None = None
) -> Callable[..., tuple[Callable[..., Any], Any]]:
    """Returns a function from `(params, *example_args)` to `(serve, weights)`.

    `serve(weights, *args)` gives what `autocast(policy)(fn)(params, *args)` gives, without
    casting the parameters again. Those that only 16-bit matmuls read are stored in 16 bits, and
    so is an embedding that is tied to one. The rest stay as they are. Put `jax.jit` around `serve`.

    The weights are dicts and lists of arrays, laid out and sharded like `params`. Only the shapes
    of `example_args` matter. If `params` holds shapes too, so do the weights. Parameters are
    converted one at a time, so they may be memory maps, or arrays that `np.asarray` loads.
    Gradients flow through `serve` to its other arguments, such as LoRA's adapters.

    Args:
        fn: A pure function whose first argument is the parameters: a pytree, or an NNX or
            Equinox module.
        policy: Anything that `get_policy` accepts.
        weights: `"int8"` or `"fp8"` stores those parameters in 8 bits instead, each as a dict of
            `"values"` and float32 `"scales"`, one for each output channel.
            `"int4"` or `"nf4"` stores two values a byte, with a scale for each 32, and large
            embeddings in int8. A head stays in 16 bits, as does a layer with a 16-bit module rule.

    >>> import autoprec, jax.numpy as jnp
    >>> def model(params, x):
    ...     return x @ params["w"] + params["b"]
    >>> params, x = {"w": jnp.eye(8), "b": jnp.ones(8)}, jnp.ones((1, 8))
    >>> serve, weights = autoprec.for_inference(model, "bf16")(params, x)
    >>> weights["w"].dtype, weights["b"].dtype, serve(weights, x).dtype
    (dtype(bfloat16), dtype('float32'), dtype('float32'))
    """
    read, bits = late.reader(read_policy, policy), _rounding(weights)

    def prepare(params: Any, /, *example_args: Any, **example_kwargs: Any) -> tuple[Any, Any]:
        policy = read()
        cast_fn = autocast(policy)(fn)
        arrays, outline = trees.split(params)
        if not arrays:
            raise TypeError(
                f"for_inference found no array in the parameters, a {type(params).__name__}. Pass "
                "them first, as a pytree or as an NNX or Equinox module."
            )
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) if trees.is_lazy(x) else x for x in arrays]
        program, _, _ = _trace(cast_fn, outline, shapes, example_args, example_kwargs)
        packs = bits in codes.LEVELS and policy.compute_dtype != F32
        forms = [
            form if form and reads.holds_at_any_batch_size(form, policy) else None
            for form in reads.forms(program, len(arrays), policy.compute_dtype if packs else None)
        ]
        if not any(forms) and (bits or policy.compute_dtype != F32):
            warn(
                f"for_inference left every parameter as it is: under {policy}, none is read by "
                "16-bit matmuls alone. autoprec.explain shows what each matmul runs in."
            )
        storages = [f and Storage.of(f, x.shape, bits) for x, f in zip(arrays, forms, strict=True)]
        saved = list(map(_saved, arrays, storages, outline.paths))
        # `serve` must hold no array, so that the caller can free the wide parameters.
        dtypes = [aval.dtype for aval in program.in_avals[: len(arrays)]]
        schema = trees.Schema(outline.paths, saved, [x.also_reads if x else () for x in storages])
        return _server(cast_fn, outline, dtypes, storages, schema), trees.plain(outline, saved)

    return prepare


def _server(
    fn: Callable[..., Any],
    outline: trees.Outline,
    dtypes: Sequence[np.dtype],
    storages: Sequence[Storage | None],
    schema: trees.Schema,
) -> Callable[..., Any]:
    def serve(weights: Any, /, *args: Any, **kwargs: Any) -> Any:
        loaded = [
            storage.load(x, dtype) if storage else (x, jax.typeof(x).update(dtype=dtype))
            for x, dtype, storage in zip(schema.read(weights), dtypes, storages, strict=True)
        ]
        operands, shapes = zip(*loaded, strict=True)
        program, others, results = _trace(fn, outline, shapes, args, kwargs)
        if wide := reads.read_wider(program, [x and x.form for x in storages]):
            raise ValueError(
                f"With these arguments {trees.name(outline.paths[wide[0]])} is read in more than "
                "the 16 bits that are stored, so the result would differ from autocast's. Keep it "
                "wide with a module rule, or give for_inference these arguments as the example."
            )
        if CURRENT.value and CURRENT.value.policy and not CURRENT.value.eager:
            # The block around this call may hold a loss, so it decides how a large head runs.
            with FOR_AN_OUTER_BLOCK(True):
                program, others, results = _trace(fn, outline, shapes, args, kwargs)
        return results.fill(running.run(program, *operands, *others))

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
    if isinstance(weights, str) and squash(weights) in _KINDS:
        return squash(weights)
    shown = repr(weights) if isinstance(weights, str) else f"<{type(weights).__name__}>"
    hint = suggest(weights, _KINDS) if isinstance(weights, str) else ""
    raise ValueError(
        f"weights={shown} is not a way to store weights.{hint} Use 'int8', 'fp8', 'int4', 'nf4', "
        "or None for the policy's 16 bits."
    )


def _check_range(x: Any, name: str, growth: float) -> None:
    if isinstance(x, (jax.ShapeDtypeStruct, jax.core.Tracer)):
        return
    largest = float(jnp.max(jnp.abs(x), initial=0, where=jnp.isfinite(x)))
    if largest * growth > FP16_MAX:
        raise ValueError(
            f"{name} holds a value of {largest:g}, which float16 cannot hold once it is rounded. "
            "Serve under 'bf16', or give its layer a module rule for 'bf16' or 'f32'."
        )


def _saved(x: Any, storage: Storage | None, path: trees.Path) -> Any:
    x = np.asarray(x) if trees.is_lazy(x) else x
    if storage and storage.form.dtype == FP16:
        _check_range(x, trees.name(path), codes.GROWTH if storage.packing else 1)
    return storage.save(x) if storage else x
