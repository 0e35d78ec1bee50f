"""Runs the calls that are meant for cuDNN on a CPU, with `implementation="xla"`.

Only the kernels are replaced. JAX still checks the arguments as it does for cuDNN, and the backward
kernel relies on the saved result and log-sum-exp, as the real one does.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.interpreters import mlir

from autoprec._passes.attention import cudnn


def gpu(capability="9.0"):
    """Tells JAX's checks of a GPU."""
    return mock.patch.multiple(
        fused,
        check_cudnn_version=lambda: 91900,
        check_compute_capability=lambda least: float(least) <= float(capability),
        is_cuda_compute_capability_equal=lambda version: version == capability,
    )


@contextlib.contextmanager
def cudnn_on_cpu():
    """Yields a list that gets the shapes and parameters of each kernel that is lowered."""
    obstacle = cudnn.obstacle
    CALLS.clear()

    def as_cuda(target, width):
        return obstacle(target._replace(platform="cuda"), width)

    with gpu(), mock.patch.object(cudnn, "obstacle", as_cuda):
        yield CALLS


CALLS = []


def _xla(q, k, v, bias, lengths, *, scale, mask_type, sliding_window_length, variadic_args, **_):
    CALLS.append(
        {
            "shapes": (q.shape, k.shape),
            "mask": mask_type.name,
            "window": sliding_window_length,
            "bias": bias.shape if variadic_args[0] else None,
            "bias_gradient": variadic_args[1],
        }
    )

    def attend(q, k, v, bias):
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            bias if variadic_args[0] else None,
            scale=scale,
            is_causal="CAUSAL" in mask_type.name,
            key_value_seq_lengths=lengths if "PADDING" in mask_type.name else None,
            local_window_size=sliding_window_length and (sliding_window_length - 1, 0),
            implementation="xla",
            return_residual=True,
        )

    return attend, [x.astype(jnp.float32) for x in (q, k, v, bias)]


def _forward(q, k, v, bias, _, lengths, *rest, is_training, **params):
    attend, arrays = _xla(q, k, v, bias, lengths, **params)
    out, lse = attend(*arrays)
    return [out.astype(q.dtype), lse.mT][: 1 + is_training]


def _backward(q, k, v, bias, _, lengths, *rest, **params):
    attend, arrays = _xla(q, k, v, bias, lengths, **params)
    saved_lse, saved_out, cotangent = (x.astype(jnp.float32) for x in rest[4:7])
    out, pull, lse = jax.vjp(attend, *arrays, has_aux=True)
    wrong = jnp.abs((saved_out - out) * cotangent) > 0.02 * (1 + jnp.abs(out)) * jnp.abs(cotangent)
    cotangent *= jnp.where(wrong, jnp.nan, jnp.exp(lse - saved_lse.mT)[..., None])
    return [x.astype(q.dtype) for x in pull(cotangent)][: 3 + params["variadic_args"][1]]


mlir.register_lowering(fused._dot_product_attention_fwd_p, mlir.lower_fun(_forward), platform="cpu")
mlir.register_lowering(
    fused._dot_product_attention_bwd_p, mlir.lower_fun(_backward), platform="cpu"
)
