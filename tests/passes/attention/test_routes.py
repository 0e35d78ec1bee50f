"""The numbers that each route gives. `exhaustive.py` has every combination."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autoprec
from autoprec._passes.attention import choice
from tests.engine.transforms import under_a_loss_scale
from tests.passes.attention import cases, checks, stand_in
from tests.passes.attention.cases import dpa


def test_blocks_that_skip_keys():
    checks.check_values(cases.FOR_CUDNN["soft cap"][0], "blockwise")


def test_blocks_of_grouped_heads_in_a_window():
    checks.check_values(cases.FOR_KERNELS["grouped window"][0], "blockwise")


def test_the_shift_of_jaxs_softmax_has_no_derivative_in_blocks_either():
    """Its comparison with the maximum missed once XLA had computed the scores twice."""
    attend = cases.FOR_BLOCKS["no gradient"][0]
    fused = autoprec.autocast(checks.ROUTES["blockwise"][0])(attend)
    with checks.small_blocks():
        step = jax.jit(checks.with_gradients(fused)).lower(*cases.ARGS)

    compiled = step.compile({"xla_backend_optimization_level": 0})
    assert "direction=EQ" not in compiled.as_text()
    got = compiled(*cases.ARGS)
    checks.assert_close(got, checks.with_gradients(attend)(*cases.ARGS), 1e-5)


def test_fully_masked_rows():
    checks.check_values(cases.FULLY_MASKED["two fills"], "own")


def test_cudnn_with_sharded_batches_and_heads():
    checks.check_sharded("one key head", "auto", "cudnn")


def causal_loss(q):
    return jnp.square(dpa(q, q, q, is_causal=True)).sum()


def test_a_second_derivative_goes_around_cudnn():
    def curvature(loss):
        return jax.jit(lambda q: jax.jvp(jax.grad(loss), (q,), (q,)))(cases.Q[:, :6] / 2)

    policy, tolerance = checks.ROUTES["cudnn"]
    with stand_in.cudnn_on_cpu() as calls:
        got = curvature(autoprec.autocast(policy)(causal_loss))
    assert calls
    checks.assert_close(got, curvature(causal_loss), tolerance)


def lowered(platform, attention="auto", width=64, length=1024):
    step = jax.grad(
        autoprec.autocast(autoprec.get_policy("bf16", attention=attention))(causal_loss)
    )
    q = jax.ShapeDtypeStruct((4, length, 2, width), jnp.float32)
    return jax.jit(step).trace(q).lower(lowering_platforms=(platform,)).as_text()


def test_the_platform_decides_when_the_program_is_lowered():
    with stand_in.gpu():
        on_gpu, on_tpu = lowered("cuda"), lowered("tpu")
    assert on_gpu.count("@__cudnn$fmha") == 2
    assert "cudnn" not in on_tpu.replace("test_routes", "")
    assert "1024x1024" not in on_tpu


def test_without_cudnn_short_attention_is_cut_into_blocks_only_for_a_cpu():
    """Elsewhere, blocks would move more bytes to save little."""
    assert "stablehlo.while" not in lowered("tpu", length=256)
    assert "256x256" not in lowered("cpu", length=256)
    assert "256x256" not in lowered("tpu", "blockwise", length=256)


def test_attention_that_is_not_cut_gives_the_same():
    attend = cases.FOR_KERNELS["shared bias, padded"][0]
    with mock.patch.object(choice, "_kernel_gains", lambda _: True):
        fused = autoprec.autocast("bf16")(attend)
        assert "whole elsewhere" in checks.notes(fused, *cases.ARGS)[0][1]
        got = jax.jit(checks.with_gradients(fused))(*cases.ARGS)
    jax.clear_caches()
    checks.assert_close(got, checks.with_gradients(attend)(*cases.ARGS), 2**-6)


@pytest.mark.parametrize(
    ("platform", "capability", "width", "why"),
    [
        ("cpu", "9.0", 64, "compiled for cpu"),
        ("cuda", "7.5", 64, "Ampere"),
        ("cuda", "8.0", 256, "heads of up to 128"),
    ],
)
def test_cudnn_cannot_be_had(platform, capability, width, why):
    with stand_in.gpu(capability), pytest.raises(ValueError, match=why):
        lowered(platform, "cudnn", width)


def test_float16_scores_do_not_overflow_and_a_loss_scale_keeps_small_gradients():
    def loss(q, k, v):
        return (dpa(q, k, v) * cases.K).sum() * 2.0**-30

    args = cases.Q.copy(), cases.K.copy(), cases.V
    args[0][0, 0] = args[1][0, 0] = 256  # Their score is far above float16's largest number.
    fused = autoprec.autocast(autoprec.get_policy("fp16", attention="blockwise"))(loss)
    gradient = jax.jit(under_a_loss_scale(jax.grad(lambda v, scale: fused(*args[:2], v) * scale)))
    want = jax.jit(jax.grad(loss, 2))(*args)
    assert not np.any(gradient(cases.V, 1.0))
    checks.assert_close(gradient(cases.V, 2.0**30), want * 2.0**30, 2**-9)  # A few fp16 roundings.


@pytest.mark.parametrize("route", ["cudnn", "own"])
def test_a_learned_scale_does_not_overflow_float16_queries(route):
    def attend(q, k, v, bias, _):
        scores = jnp.einsum("bthd,bshd->bhts", 100 * q, k / 2**16) * (1000 + bias[:, :1, :1])
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)

    def cast(attention):
        return jax.jit(autoprec.autocast(autoprec.get_policy("fp16", attention=attention))(attend))

    def own(*arrays, **options):  # JAX 0.10's has no float16 on a CPU.
        return dpa(*(x.astype(jnp.float32) for x in arrays), **options)

    with checks.small_blocks():
        got = cast(own if route == "own" else route)(*cases.ARGS)
    checks.assert_close(got, cast("written")(*cases.ARGS), 2**-9)  # A few fp16 roundings.


@pytest.mark.parametrize("route", ["cudnn", "own"])
def test_jaxs_strict_options_are_for_the_users_code(route):
    def attend(q, mask):
        scores = jnp.einsum("bthd,bshd->bhts", q, q) + jnp.where(mask, 0.0, -1e9)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), q).sum()

    step = jax.jit(jax.grad(autoprec.autocast(checks.ROUTES[route][0])(attend)))
    mask = cases.left_padding(cases.LENGTHS)
    with (
        checks.small_blocks(),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        got = step(cases.Q / 2, mask)
    checks.assert_close(got, jax.grad(attend)(cases.Q / 2, mask), checks.ROUTES[route][1])


def test_devices_may_share_the_arrays_and_differ_in_their_masks():
    attend, (policy, tolerance) = cases.FULLY_MASKED["absorbed"], checks.ROUTES["cudnn"]
    specs = *[jax.P()] * 4, jax.P("masks")
    args = *(x[:1] for x in cases.ARGS[:3]), *cases.ARGS[3:]
    mesh = jax.make_mesh((2,), ("masks",), (jax.sharding.AxisType.Auto,))
    with checks.small_blocks(), jax.set_mesh(mesh):
        got, want = (
            jax.jit(checks.with_gradients(jax.shard_map(f, in_specs=specs, out_specs=specs[-1])))(
                *args
            )
            for f in (autoprec.autocast(policy)(attend), attend)
        )
    checks.assert_close(got, want, tolerance)
