"""The two halves of `jax.nn.dot_product_attention(implementation="cudnn")`, one at a time."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src.cudnn import fused_attention_stablehlo as fused

from autoprec._jax.jaxprs import bind, evaluate
from autoprec._jax.types import Array, Eqn

_FORWARD, _BACKWARD = (f"dot_product_attention_{half}_wrapper" for half in ("fwd", "bwd"))


def cudnn_widest_head() -> int:
    """Returns the most features in a head that cuDNN can train with here; 0 without cuDNN."""
    try:
        fused.check_cudnn_version()
    except RuntimeError:
        return 0
    if fused.is_cuda_compute_capability_equal("9.0"):
        return 256
    return 128 * fused.check_compute_capability("8.0")


def cudnn_forward(
    q: Array, k: Array, v: Array, bias: Any = None, *, training: bool, **rest: Any
) -> list[Any]:
    """Returns the result, and in training the float32 log-sum-exp of each row."""
    if not training:
        return [_attention(rest)(q, k, v, bias)]
    saved: list[Any] = []

    def keeping(eqn: Eqn, args: list[Any]) -> list[Any]:
        results = bind(eqn, args)
        saved.extend(results if eqn.primitive.name == _FORWARD else ())
        return results

    evaluate(jax.make_jaxpr(lambda: jax.vjp(_attention(rest), q, k, v, bias)[0])(), [], keeping)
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
    **rest: Any,
) -> list[Any]:
    """Returns the gradients of `q`, `k`, `v` and perhaps `bias`, given the forward results."""
    grads: list[Any] = []

    def resuming(eqn: Eqn, args: list[Any]) -> list[Any]:
        if eqn.primitive.name == _FORWARD:
            return [out, lse]
        if eqn.primitive.name != _BACKWARD:
            return bind(eqn, args)
        # JAX would compute the gradient of any bias, which is as large as the scores.
        grads.extend(bind(eqn, args, variadic_args=(eqn.params["variadic_args"][0], bias_gradient)))
        return [*grads, args[3]][: len(eqn.outvars)]

    both = jax.make_jaxpr(lambda: jax.vjp(_attention(rest), q, k, v, bias)[1](cotangent))()
    evaluate(both, [], resuming)
    return grads


def _attention(options: dict[str, Any]) -> Callable[..., Any]:
    return lambda *arrays: jax.nn.dot_product_attention(*arrays, **options, implementation="cudnn")
