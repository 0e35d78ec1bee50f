"""One step, laid out over four devices in every way, against the same step on one device."""

import functools
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import autoprec
from tests.training import two_hosts
from tests.training.helpers import assert_close, environment, normal, stepper

OPTIONS = {
    "kahan": {"accumulate": 2},
    "stochastic": {"rounding": "stochastic", "state_dtype": "bf16"},
}
W = normal(0, 8, 4, dtype=jnp.bfloat16)
# Small integers, so that gradients are exact in bfloat16 however they are summed.
GOOD = np.random.default_rng(0).integers(-3, 4, (16, 8)).astype(np.float32)
BAD = GOOD.copy()
BAD[-1, -1] = np.inf  # In the last device's rows, and only in its share of the gradient.
BATCHES = GOOD, GOOD, GOOD, BAD, GOOD, GOOD


def make_tx(name):
    return autoprec.optimizer(optax.adamw(0.01), "fp16", **OPTIONS[name])


def make_step(tx, gather=lambda w: w, combine=lambda grads: grads):
    def loss_fn(w, x):
        return (x.mean(0)[:, None] * gather(w)).sum()

    def step(carry, x):
        grad_fn = autoprec.value_and_grad(loss_fn, microbatches=2)
        return stepper(tx)(carry, combine(grad_fn(carry[0], x, opt_state=carry[1])[1]))

    return step


@functools.cache
def on_one_device(name):
    tx = make_tx(name)
    return functools.reduce(jax.jit(make_step(tx)), BATCHES, (W, tx.init(W)))


def check(carry, name):
    assert_close(carry, on_one_device(name))
    stats = autoprec.stats(carry[1])
    assert [int(shard.data) for shard in stats.skipped.addressable_shards] == [1] * 4
    assert stats.loss_scale == 2**14


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P(), P("x")], ids=["data_parallel", "fully_sharded"])
def test_jit(name, axis_type, spec):
    mesh, tx = jax.make_mesh((4,), ("x",), (axis_type,)), make_tx(name)
    on_one_device(name)
    with jax.set_mesh(mesh):
        w = jax.device_put(W, spec)
        start = w, tx.init(w)
        batches = jax.device_put(BATCHES, P("x"))
        carry = functools.reduce(jax.jit(make_step(tx)), batches, start)
        check(carry, name)
    large = [x for x in jax.tree.leaves((start, carry)) if x.ndim]
    assert len(large) == 2 * (5 if name == "kahan" else 3)
    assert all(x.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2) for x in large)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("sharded", [False, True], ids=["data_parallel", "fully_sharded"])
def test_shard_map(sharded, check_vma):
    name = "kahan" if sharded else "stochastic"
    mesh, tx = jax.make_mesh((4,), ("x",), (AxisType.Auto,)), make_tx(name)
    if sharded:
        gather = functools.partial(jax.lax.all_gather, axis_name="x", tiled=True)
        step = make_step(tx, gather, lambda grads: grads / 4)
    else:  # With check_vma, JAX has already summed the gradient of a replicated weight.
        step = make_step(tx, combine=lambda g: g / 4 if check_vma else jax.lax.pmean(g, "x"))
    start = W, tx.init(W)
    specs = jax.tree.map(lambda x: P("x") if sharded and x.ndim else P(), start)
    step = jax.shard_map(
        step, mesh=mesh, in_specs=(specs, P("x")), out_specs=specs, check_vma=check_vma
    )
    start = jax.device_put(start, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    check(functools.reduce(jax.jit(step), BATCHES, start), name)


@pytest.mark.parametrize("name", OPTIONS)
def test_pmap(name):
    tx = make_tx(name)
    step = jax.pmap(make_step(tx, combine=lambda grads: jax.lax.pmean(grads, "x")), "x")
    start = jax.pmap(lambda w: (w, tx.init(w)))(np.stack([W] * 4))
    carry = functools.reduce(step, (x.reshape(4, 4, 8) for x in BATCHES), start)
    for device in range(4):
        assert_close(jax.tree.map(lambda x, i=device: np.asarray(x)[i], carry), on_one_device(name))
    assert autoprec.stats(carry[1]).skipped.tolist() == [1] * 4
    assert autoprec.unless_skipped(carry[1], np.ones((4, 3)), np.zeros((4, 3))).all()


@pytest.mark.parametrize(
    ("transform", "axis_name", "expected"),
    [
        (jax.pmap, None, [0, 0]),
        (jax.pmap, (), [-1, 0]),
        (jax.vmap, None, [-1, 0]),
        (functools.partial(jax.vmap, axis_name="x"), "x", [0, 0]),
    ],
)
def test_which_mapped_axes_share_the_decision(transform, axis_name, expected):
    tx = autoprec.optimizer(optax.sgd(1.0), "fp16", axis_name=axis_name)
    step = transform(lambda w, grad: stepper(tx)((w, tx.init(w)), grad)[0])
    assert step(np.zeros(2, np.float32), np.float32([1, np.inf])).tolist() == expected


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_optax_can_derive_the_states_specs_from_the_parameters(dtype):
    tx, params = make_tx("kahan"), {"w": W.astype(dtype), "b": jnp.ones(4)}

    def is_empty(x):
        return x is None or isinstance(x, optax.MaskedNode)

    specs = optax.tree_map_params(
        tx,
        lambda x, spec: x if is_empty(x) else spec,
        jax.eval_shape(tx.init, params),
        {"w": P("x", None), "b": P("x")},
        transform_non_params=lambda _: P(),
        is_leaf=is_empty,
    )
    ranks = jax.tree.map(lambda x, spec: x.ndim == len(spec), tx.init(params), specs)
    assert jax.tree.all(ranks)


def test_two_processes_both_skip_when_one_overflows():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        subprocess.Popen(
            [sys.executable, two_hosts.__file__, address, str(rank)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=environment(),
        )
        for rank in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    for host, output in zip(hosts, outputs, strict=True):
        assert host.returncode == 0, output
        for how in ("jit", "shard_map"):
            assert f"{how}: w=[-2.0] applied=2 skipped=1 scale=16384.0" in output
