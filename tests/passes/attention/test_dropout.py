"""Dropout on the weights keeps the program's own bits, and never holds them whole."""

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autoprec
from autoprec import _jax
from autoprec._facts import axes, layouts
from autoprec._passes.attention import draws
from tests.passes.attention import cases, checks
from tests.passes.attention.cases import ARGS, B, H, T

KEY = jax.random.key(3)


def kept(key, w, shape=None):
    return jnp.where(jax.random.bernoulli(key, 0.7, shape or w.shape), w / 0.7, 0)


SPELLINGS = {
    "haiku": lambda key, w: hk.dropout(key, 0.3, w),
    "linen": lambda key, w: nn.Dropout(0.3, deterministic=False).apply({}, w, rng=key),
    "a key for each example": lambda key, w: jax.vmap(kept)(jax.random.split(key, B), w),
    "an old key": lambda key, w: kept(jax.random.key_data(key), w),
    "uniform": lambda key, w: w * (jax.random.uniform(key, w.shape, jnp.bfloat16) > 0.3),
    "flat": lambda key, w: kept(key, w.reshape(B * H, T, T)).reshape(w.shape),
    "shared": lambda key, w: kept(key, w, (1, 1, T, T)),
}


def attend(spelling, impl=None):
    def weigh(s, _, lengths):
        key = jax.random.key(lengths[1], impl=impl)
        return SPELLINGS[spelling](key, jax.nn.softmax(cases.hide(s)))

    return cases.between(weigh)


def holds_all_scores(fn):
    with checks.small_blocks():
        fused = autoprec.autocast(checks.ROUTES["blockwise"][0])(fn)
        text = jax.jit(checks.with_gradients(fused)).lower(*ARGS).compile().as_text()
    return any(f"[{shape},{T},{T}]" in text for shape in (f"{B},{H}", B * H))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_block_makes_its_own_bits(spelling):
    checks.check_values(attend(spelling), "blockwise")
    assert not holds_all_scores(attend(spelling))


def test_the_older_generator_too():
    with jax.threefry_partitionable(False):
        checks.check_values(attend("shared"), "blockwise")  # An odd number of bits
        assert not holds_all_scores(attend("haiku"))


def test_a_generator_that_cannot_skip_ahead_is_held_whole_and_explained():
    checks.check_values(attend("haiku", "rbg"), "blockwise")
    assert holds_all_scores(attend("haiku", "rbg"))
    policy = autoprec.get_policy("bf16", attention="blockwise")
    for impl in ("rbg", None):
        report = autoprec.explain(attend("haiku", impl), policy)(*ARGS)
        [line] = (x for x in report.rewrites if x.name == "attention")
        assert ("held whole" in line.reason) == bool(impl)


def test_places_beyond_32_bits():
    shape, starts = (3, 70_001, 90_001), (2, 69_990, 89_000)
    drawn = _jax.inlined(jax.make_jaxpr(lambda key: jax.random.bits(key, shape))(KEY))
    counted = _jax.inlined(drawn, draws.counted)
    layout = layouts.named(shape)
    block = {
        dim[0]: layouts.Span(x, n) for dim, x, n in zip(layout, starts, (1, 2, 3), strict=True)
    }
    plan = axes.Plan(counted, [(counted.jaxpr.outvars[0], layout)], block)
    [got] = jax.jit(lambda key: plan([key], block))(KEY)
    places = np.ravel_multi_index(np.indices((1, 2, 3)) + np.reshape(starts, (3, 1, 1, 1)), shape)
    counts = np.stack([places >> 32, places % 2**32]).astype(np.uint32)
    one, other = jax.extend.random.threefry_2x32(jax.random.key_data(KEY), counts)
    assert counts[0].all()
    np.testing.assert_array_equal(got, one ^ other)


def test_each_device_may_have_a_key_of_its_own():
    def weigh(s, *_):
        return kept(jax.random.fold_in(KEY, jax.lax.axis_index("data")), jax.nn.softmax(s))

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    rows, fn = jax.P("data"), cases.between(weigh)
    with jax.set_mesh(mesh):
        got, want = (
            jax.jit(jax.shard_map(f, in_specs=(rows,) * 3 + (jax.P(), rows), out_specs=rows))(*ARGS)
            for f in (autoprec.autocast(checks.ROUTES["blockwise"][0])(fn), fn)
        )
    checks.assert_close(got, want, 1e-5)


def test_the_backward_pass_is_no_reuse_of_the_key():
    with jax.debug_key_reuse(True):
        checks.check_values(attend("haiku"), "blockwise")


def test_64_bits_for_each_weight():
    def weigh(s, *_):
        return jax.nn.softmax(s) * jax.random.bernoulli(KEY, 0.7, s.shape)

    def fn(q, k, v, *_):
        return jnp.einsum("bhts,bshd->bthd", weigh(jnp.einsum("bthd,bshd->bhts", q, k)), v)

    with jax.enable_x64():
        checks.check_values(fn, "blockwise")
        assert not holds_all_scores(fn)
