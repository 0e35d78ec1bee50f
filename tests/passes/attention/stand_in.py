"""Runs the calls that are meant for cuDNN on a CPU, by its contract and none of autoprec's code.

JAX still checks and converts the arguments as it does for cuDNN. As in the real kernels, offsets
count elements from the start of the batch, each sequence has a row of statistics, the backward
pass trusts the saved result and statistics, and what lies in no sequence is never written. Here
that is NaN.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir

from autoprec._passes.attention.cudnn import route

CALLS = []  # What each kernel that was lowered is given
RUNS = []  # The same, for each time that one ran
FUNCTIONS = []  # What the last forward call does to its scores
_counting = False


def gpu(capability="9.0", version=91900):
    """Tells JAX's checks of a GPU."""
    return mock.patch.multiple(
        fused,
        check_cudnn_version=lambda: version,
        check_compute_capability=lambda least: float(least) <= float(capability),
        is_cuda_compute_capability_equal=lambda other: other == capability,
    )


@contextlib.contextmanager
def cudnn_on_cpu(*card, counting=False):
    """Yields `CALLS`, or with `counting`, which needs a single device, `RUNS`."""
    obstacle = route.obstacle
    CALLS.clear()
    RUNS.clear()

    def as_cuda(target, *args, **options):
        return obstacle(target._replace(platform="cuda"), *args, **options)

    with (
        gpu(*card),
        mock.patch.object(route, "obstacle", as_cuda),
        mock.patch.dict(globals(), _counting=counting),
    ):
        yield RUNS if counting else CALLS


class Call:
    """One call's arrays, with a row of the batch for each sequence."""

    def __init__(self, half, q, k, v, bias, q_lengths, k_lengths, q_offsets, k_offsets, params):
        kind, window = params["mask_type"].name, params["sliding_window_length"]
        self.packed, self.params = q_offsets.ndim == 2, params
        has_bias, bias_gradient = params["variadic_args"]
        assert not (self.packed and (has_bias or "PADDING" not in kind))
        assert not params.get("score_mod_jaxpr") or (kind, window, has_bias) == ("NO_MASK", None, 0)
        said = {
            "half": half,
            "shapes": (q.shape, k.shape),
            "mask": kind,
            "window": window,
            "sequences": q_lengths.shape[1] if self.packed else 1,
            "bias": bias.shape if has_bias else None,
            "bias_gradient": bias_gradient,
            "capped": bool(params.get("score_mod_jaxpr")),
        }
        CALLS.append(said)
        if _counting:
            jax.debug.callback(lambda: RUNS.append(said))
        self.bias = bias.astype(jnp.float32) if has_bias else 0
        count, t, s = len(q) * said["sequences"], jnp.arange(q.shape[1]), jnp.arange(k.shape[1])
        if "PADDING" not in kind:
            q_lengths, k_lengths = jnp.full(count, len(t)), jnp.full(count, len(s))
        self.places = [
            self._places(x, offsets, lengths.ravel(), count)
            for x, offsets, lengths in ((q, q_offsets, q_lengths), (k, k_offsets, k_lengths))
        ]
        self.real = (t < q_lengths.reshape(-1, 1))[:, None]
        self.seen = self.real[..., None] & (s < k_lengths.reshape(-1, 1, 1, 1))
        self.seen &= (s <= t[:, None]) | ("CAUSAL" not in kind)
        self.seen &= (s > t[:, None] - window) if window else True
        self.group = q.shape[2] // k.shape[2]
        self.q = self.read(q, 0)
        self.k, self.v = (jnp.repeat(self.read(x, 1), self.group, 2) for x in (k, v))
        self.scores = jnp.einsum("bthd,bshd->bhts", self.q, self.k) * params["scale"]

    def _places(self, x, offsets, lengths, count):
        """Returns the position in the whole batch of each sequence's tokens, or one beyond it."""
        rows, length, heads, width = x.shape
        starts = jnp.arange(count) * length
        if self.packed:
            starts = offsets.ravel()[:count] // (heads * width)
        place = jnp.arange(length)
        return jnp.where(place < lengths[:, None], starts[:, None] + place, rows * length)

    def read(self, x, side):
        tokens = x.reshape(-1, *x.shape[2:]).astype(jnp.float32)
        return tokens.at[self.places[side]].get(mode="fill", fill_value=0)

    def written(self, like, x, side):
        tokens = jnp.full((like.shape[0] * like.shape[1], *x.shape[2:]), jnp.nan)
        tokens = tokens.at[self.places[side]].set(x, mode="drop")
        return tokens.reshape(*like.shape[:2], *x.shape[2:]).astype(like.dtype)

    def logits(self, changed):
        return jnp.where(self.seen, changed + self.bias, -jnp.inf)


def _forward(q, k, v, *rest, is_training, **params):
    call = Call("forward", q, k, v, *rest[:5], params)
    scores = call.scores
    if params.get("score_mod_jaxpr"):
        [scores] = jaxpr_as_fun(params["score_mod_jaxpr"])(scores, *rest[7:])
        FUNCTIONS[:] = [params["score_mod_jaxpr"]]
    logits = call.logits(scores)
    out = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(logits), call.v)
    stats = jnp.where(call.real, jax.nn.logsumexp(logits, -1), jnp.nan)
    return [call.written(q, out, 0), stats][: 1 + is_training]


def _backward(q, k, v, *rest, **params):
    call = Call("backward", q, k, v, *rest[:5], params)
    stats, out, cotangent = rest[7], call.read(rest[8], 0), call.read(rest[9], 0)
    scores, derivative = call.scores, params.get("score_mod_jaxpr")
    if derivative:
        # XLA takes the function from the forward call, and its derivative from this one.
        [scores] = jaxpr_as_fun(FUNCTIONS[0])(scores, *rest[10:])
    weights = jnp.where(call.seen, jnp.exp(call.logits(scores) - stats[..., None]), 0)
    change = jnp.einsum("bthd,bshd->bhts", cotangent, call.v)
    change = weights * (change - jnp.einsum("bthd,bthd->bht", cotangent, out)[..., None])
    [scaled] = jaxpr_as_fun(derivative)(change, call.scores, *rest[10:]) if derivative else [change]
    scaled *= params["scale"]

    def by_key(x, y):
        x = jnp.einsum("bhts,bthd->bshd", x, y)
        return x.reshape(*x.shape[:2], -1, call.group, x.shape[-1]).sum(3)

    grads = [
        call.written(q, jnp.einsum("bhts,bshd->bthd", scaled, call.k), 0),
        call.written(k, by_key(scaled, call.q), 1),
        call.written(v, by_key(weights, cotangent), 1),
    ]
    if params["variadic_args"][1]:
        shared = [i for i, n in enumerate(rest[0].shape) if n == 1]
        grads.append(change.sum(shared, keepdims=True).astype(q.dtype))
    return grads


mlir.register_lowering(fused._dot_product_attention_fwd_p, mlir.lower_fun(_forward), platform="cpu")
mlir.register_lowering(
    fused._dot_product_attention_bwd_p, mlir.lower_fun(_backward), platform="cpu"
)
