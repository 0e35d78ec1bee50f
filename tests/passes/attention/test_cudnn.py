"""Fused attention asks for nothing that JAX, cuDNN or the GPU lacks. No test needs a device."""

import contextlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import autoprec
from autoprec._passes.attention.cudnn import launch
from tests.passes.attention import cases, checks, stand_in


def shape(*sizes, dtype=jnp.float32, sharding=None):
    return jax.ShapeDtypeStruct(sizes, dtype, sharding=sharding)


def attention(**options):
    def loss(q, mask=None, bias=None):
        return jax.nn.dot_product_attention(q, q, q, bias, mask, **options).sum()

    return loss


def gradient(fn, wanted="auto", argnums=0):
    policy = autoprec.get_policy("bf16", attention=wanted)
    return jax.jit(jax.grad(autoprec.autocast(policy)(fn), argnums))


def calls(step, *args, card=()):
    """Returns what each backward kernel is asked for."""
    with stand_in.cudnn_on_cpu(*card) as found:
        step.lower(*args)
    return [call for call in found if call["half"] == "backward"]


Q, PADDING = shape(2, 256, 4, 64), shape(2, 1, 1, 256, dtype=bool)


@pytest.mark.parametrize("length", [192, 576, 200])
def test_a_bias_over_part_of_a_tile_of_keys_comes_with_lengths(length):
    """Hopper's backward kernel otherwise gives NaN for very low scores: PyTorch issue 196678."""
    found = calls(
        gradient(attention()), shape(2, length, 4, 64), shape(2, 1, 1, length, dtype=bool)
    )
    assert {call["mask"] for call in found if call["bias"]} == {"PADDING"}


def test_no_batch_is_too_large_to_launch():
    """PyTorch pull requests 180718 and 181235."""
    q, mask = shape(65536, 128, 1, 8), shape(65536, 1, 128, 128, dtype=bool)
    for args in ([q], [q, mask]):
        found = calls(gradient(attention()), *args)
        assert found and all(x["shapes"][0][0] * x["sequences"] <= 65535 for x in found)


def test_no_offset_overflows():
    found = calls(
        gradient(attention()), shape(64, 8192, 64, 128), shape(64, 1, 1, 8192, dtype=bool)
    )
    assert 2**28 < max(np.prod(x["shapes"][0]) for x in found if x["sequences"] > 1) < 2**31


@pytest.mark.parametrize("name", ["padding", "steep bias, padded"])
def test_a_batch_in_parts_gives_the_same(name):
    with mock.patch.multiple(launch, _MOST_SEQUENCES=2, _MOST_SPREAD=1):
        checks.check_values(cases.FOR_KERNELS[name][0], "cudnn")
    assert stand_in.RUNS[-1]["shapes"][0][0] == 1


def test_an_old_cudnn_gets_nothing_that_it_refuses():
    step = gradient(attention(is_causal=True, local_window_size=(63, 0)))
    found = calls(step, Q, PADDING, card=("9.0", 90800))
    assert found and not any(call["window"] or call["sequences"] > 1 for call in found)
    assert [call["window"] for call in calls(step, Q, card=("9.0", 90800))] == [64]
    for version in (91000, 91001):
        assert calls(gradient(attention()), Q, card=("9.0", version)) == []


def test_a_window_that_an_old_cudnn_refuses_goes_into_the_array():
    fn = cases.softmax_of(
        lambda s, b, _: cases.hide(s + b, cases.causal() & (cases.distance() < 4))
    )
    with checks.small_blocks("9.0", 90800):
        got = jax.jit(autoprec.autocast(checks.ROUTES["cudnn"][0])(fn))(*cases.ARGS)
    checks.assert_close(got, fn(*cases.ARGS), checks.ROUTES["cudnn"][1])


@pytest.mark.parametrize(
    ("capability", "flags", "offsets"),
    [
        ("9.0", "", True),
        ("10.0", "", True),
        ("8.0", "", False),
        ("12.0", "", False),
        ("9.0", "--xla_gpu_deterministic_ops=true", False),
        ("9.0", "--xla_gpu_exclude_nondeterministic_ops --xla_dump_to=x", False),
        ("9.0", "--xla_gpu_deterministic_ops=false", True),
    ],
)
def test_offsets_go_only_where_they_take_little_memory(capability, flags, offsets, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    found = calls(gradient(attention()), Q, PADDING, card=(capability,))
    assert any(call["sequences"] > 1 for call in found) == offsets


@pytest.mark.parametrize(("capability", "asked"), [("9.0", True), ("10.0", False)])
def test_a_b200_is_asked_for_no_gradient_of_a_bias(capability, asked):
    args = Q, None, shape(1, 4, 256, 256)
    assert bool(calls(gradient(attention(), argnums=(0, 2)), *args, card=(capability,))) == asked
    assert calls(gradient(attention()), *args, card=(capability,))


def test_a_soft_cap_needs_a_recent_cudnn():
    def capped(q):
        return jnp.einsum("bts,bsd->btd", jax.nn.softmax(jnp.tanh(q @ q.mT)), q).sum()

    for card in (("8.0",), ("12.0",), ("9.0", 91200)):
        assert calls(gradient(capped), shape(8, 256, 64), card=card) == []


def sharded(mesh, *sizes):
    return shape(*sizes, sharding=jax.NamedSharding(mesh, P("data")))


def test_a_step_for_several_gpus_is_the_same_program_each_time():
    """The persistent compilation cache hashes it."""

    def text(**options):
        q = sharded(jax.make_mesh((4,), ("data",), (AxisType.Auto,)), 4, 256, 4, 64)
        with stand_in.gpu():
            traced = gradient(attention(**options)).trace(q)
            return traced.lower(lowering_platforms=("cuda",)).as_text()

    def names(text):
        return set(re.findall(r'CustomSPMDPartitioning.*?backend_config = "(\w+)"', text))

    first = text(is_causal=True)
    jax.clear_caches()
    assert first == text(is_causal=True)
    assert len(names(first)) == 2 and not any(name.isdigit() for name in names(first))
    assert names(first).isdisjoint(names(text()) | names(text(is_causal=True, scale=0.5)))


@pytest.mark.parametrize(
    "specs",
    [
        (P(None, None, ("b", "a")), P(("b", "a"))),
        (P("b", None, "a"), P("a")),
        (P(("a", "b")), P()),  # Two examples do not divide among four devices.
    ],
)
def test_any_sharding_gives_the_same_without_a_mesh_in_context(specs):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    attend, (policy, tolerance) = cases.FOR_KERNELS["bias"][0], checks.ROUTES["cudnn"]

    def pinned(*args):
        pin = [jax.NamedSharding(mesh, specs[i == 3]) for i in range(4)]
        return attend(*jax.lax.with_sharding_constraint(list(args[:4]), pin), args[4])

    with checks.small_blocks():
        got = jax.jit(checks.with_gradients(autoprec.autocast(policy)(pinned)))(*cases.ARGS)
    checks.assert_close(got, checks.with_gradients(attend)(*cases.ARGS), tolerance)


def test_attention_and_a_loss_head_export_for_a_tpu_mesh_that_is_not_here():
    def loss(w, x):
        labels = jnp.arange(len(x))
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()

    mesh = jax.sharding.AbstractMesh((8,), ("data",), (AxisType.Auto,))
    for step, args in (
        (gradient(attention(is_causal=True)), [sharded(mesh, 8, 256, 4, 64)]),
        (gradient(loss), [shape(256, 32768), sharded(mesh, 16384, 256)]),
    ):
        assert jax.export.export(step, platforms=["tpu"])(*args).nr_devices == 8


def test_a_kernel_of_ones_own_may_need_the_mesh():
    def kernel(*arrays, **options):
        return jax.nn.dot_product_attention(*arrays, **options, implementation="cudnn")

    q = jax.device_put(
        cases.Q[:, :12],
        jax.NamedSharding(jax.make_mesh((2,), ("data",), (AxisType.Auto,)), P("data")),
    )
    with stand_in.gpu():
        got = gradient(attention(is_causal=True), kernel)(q)
    checks.assert_close(got, jax.grad(attention(is_causal=True))(q), checks.ROUTES["cudnn"][1])


@contextlib.contextmanager
def turned_on(flag):
    if flag not in jax.config.values:
        pytest.skip("JAX has no such flag")
    before = jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, before)


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_no_execution", "jax_custom_jvp3"])
def test_cudnn_is_reached_under_a_flag(flag):
    with turned_on(flag):
        assert calls(gradient(attention(is_causal=True)), Q, PADDING)


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_jvp3"])
def test_blocks_are_right_under_a_flag(flag):
    with turned_on(flag):
        checks.check_values(cases.FOR_BLOCKS["own rule"][0], "blockwise")
