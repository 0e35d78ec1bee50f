"""cuDNN's attention: what it can do here, and its two halves, one at a time."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as fused

from autoprec._jax.jaxprs import bind, evaluate
from autoprec._jax.lowering import evaluate_now
from autoprec._jax.types import Array, Eqn

_FORWARD, _BACKWARD = (f"dot_product_attention_{half}_wrapper" for half in ("fwd", "bwd"))
_DETERMINISTIC = r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=(?i:true|1))?(\s|$)"


class Cudnn(NamedTuple):
    """What cuDNN, JAX and the GPU together can do.

    Attributes:
        widest: The most features in a head that it can train with; 0 if it cannot be used.
        offsets: Whether it takes several sequences in one row of a batch.
        changes_scores: Whether it takes a function of the scores.
        biased_window: Whether it takes a window together with a bias.
        bias_gradient: Whether it gives a bias's gradient under any of XLA's options.
    """

    widest: int = 0
    offsets: bool = False
    changes_scores: bool = False
    biased_window: bool = False
    bias_gradient: bool = False


def cudnn_here() -> Cudnn:
    """Returns what can be asked of cuDNN, as JAX's own checks see the machine."""
    try:
        version = fused.check_cudnn_version()
    except RuntimeError:
        return Cudnn()
    least = fused.check_compute_capability
    too_old = version < 91100 and fused.is_cuda_compute_capability_equal("10.3")
    if not least("8.0") or version in (91000, 91001) or too_old:  # Its frontend refuses those two.
        return Cudnn()
    hopper, blackwell = least("9.0") and not least("10.0"), least("10.0") and not least("12.0")
    # Other cards, and Hopper if it must be deterministic, take a row's memory for each sequence.
    deterministic = re.search(_DETERMINISTIC, os.environ.get("XLA_FLAGS", ""))
    takes_function = "score_mod" in inspect.signature(fused.dot_product_attention).parameters
    return Cudnn(
        widest=256 if hopper else 128,
        offsets=version >= 91002 and (blackwell or (hopper and not deterministic)),
        changes_scores=version >= 91300 and (hopper or blackwell) and takes_function,
        biased_window=version >= 91002,
        bias_gradient=not blackwell,  # It has no deterministic one, and XLA may be told to be so.
    )


@functools.cache
def cudnn_offsets_grouped_keys() -> bool:
    """JAX 0.10 scales the keys' offsets by the number of the queries' heads."""
    lengths, starts = np.ones((1, 2), np.int32), np.arange(3, dtype=np.int32)[None]
    q, k = (np.zeros((1, 2, heads, 1)) for heads in (2, 1))
    fixed = evaluate_now(lambda: fused._fix_seqlen_offsets(lengths, lengths, starts, starts, q, k))
    return bool(np.array_equal(fixed[3], starts))


def cudnn_forward(
    q: Array, k: Array, v: Array, bias: Any = None, *, training: bool, **options: Any
) -> list[Any]:
    """Returns the result, and in training the float32 log-sum-exp of each sequence's rows."""
    if not training:
        return [_attention(**options)(q, k, v, bias)]
    saved: list[Any] = []

    def keeping(eqn: Eqn, args: list[Any]) -> list[Any]:
        results = bind(eqn, args)
        saved.extend(results if eqn.primitive.name == _FORWARD else ())
        return results

    half = jax.make_jaxpr(lambda: jax.vjp(_attention(**options), q, k, v, bias)[0])()
    evaluate(half, [], keeping)
    out, lse = saved
    return [out, lse]


def cudnn_backward(
    q: Array,
    k: Array,
    v: Array,
    bias: Any = None,
    *,
    out: Any,
    lse: Array,
    cotangent: Array,
    bias_gradient: bool,
    **options: Any,
) -> list[Any]:
    """Returns the gradients of `q`, `k`, `v` and perhaps `bias`, given the forward results."""
    if "score_mod" in options:  # XLA reads that from the call that gives the statistics directly.
        return [*jax.vjp(_attention(**options), q, k, v)[1](cotangent)]
    grads: list[Any] = []

    def resuming(eqn: Eqn, args: list[Any]) -> list[Any]:
        if eqn.primitive.name == _FORWARD:
            return [out, lse]
        if eqn.primitive.name != _BACKWARD:
            return bind(eqn, args)
        # JAX would compute the gradient of any bias, which is as large as the scores.
        grads.extend(bind(eqn, args, variadic_args=(eqn.params["variadic_args"][0], bias_gradient)))
        return [*grads, args[3]][: len(eqn.outvars)]

    both = jax.make_jaxpr(lambda: jax.vjp(_attention(**options), q, k, v, bias)[1](cotangent))()
    evaluate(both, [], resuming)
    return grads


def _attention(*, causal: bool = False, **options: Any) -> Callable[..., Any]:
    parts = ["PADDING"] * ("q_seqlen" in options) + ["CAUSAL"] * causal
    kind = fused.MaskType["_".join(parts) or "NO_MASK"]
    return functools.partial(fused.dot_product_attention, mask_type=kind, **options)
