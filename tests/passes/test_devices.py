"""What devices send one another. In fp16, since XLA:CPU widens bf16 collectives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from autoprec import autocast, get_policy
from tests import jaxprs
from tests.engine.transforms import normal, relative_error, under_a_loss_scale
from tests.passes.programs import with_slope

W, X = normal(0, 64, 64) / 8, normal(1, 256, 64)
LAYERS = {
    "right": lambda w, x: x @ w,
    "left": lambda w, x: jax.vmap(lambda row: w @ row)(x),
    "after a norm": lambda w, x: jax.nn.standardize(jnp.tanh(x @ w)) @ w.T,
    "of rank 3": lambda w, x: jnp.einsum("bd,dhk->bhk", x, w.reshape(64, 8, 8)),
    "scanned": lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, jnp.stack([w, w]))[0],
    "convolution": lambda w, x: lax.conv(x[..., None], w[..., None], (1,), "SAME"),
}


def gathered(f):
    return re.findall(r"all_gather.*x(\w+)>$", jax.jit(f).lower(W, X).as_text(), re.MULTILINE)


def mesh():
    return Mesh(np.array(jax.devices()), ("data",))


@pytest.mark.parametrize(
    ("name", "options", "sent"),
    [
        *((name, {}, "f32") for name in LAYERS),
        ("after a norm", {"activation_dtype": "fp16"}, "f32"),
        ("right", {"reduce_dtype": "fp16"}, "f16"),
    ],
)
def test_a_weights_gradient_is_summed_in_reduce_dtype(name, options, sent):
    def loss(w, x):
        return jnp.sum(jnp.tanh(LAYERS[name](w, x)) ** 2)

    whole, split = (NamedSharding(mesh(), spec) for spec in (P(), P("data")))
    grad = jax.grad(under_a_loss_scale(autocast(get_policy("fp16", **options))(loss)))
    step = jax.jit(grad, in_shardings=(whole, split), out_shardings=whole).lower(W, X).compile()
    results = re.findall(r"= (.*) all-reduce\(", step.as_text())
    assert set(re.findall(r"(\w+)\[", "".join(results))) == {sent}
    assert relative_error(step(W, X), jax.grad(loss)(W, X)) < 2.0**-7


def test_one_device_has_no_float32_gradient_to_write():
    grad = jax.grad(autocast("bf16")(lambda w, x: jnp.tanh(x @ w).sum()))
    dots = [x for x in jax.jit(grad).lower(W, X).as_text().splitlines() if "dot_general" in x]
    assert len(dots) == 2 and all(dot.endswith("xbf16>") for dot in dots)


@pytest.mark.parametrize("reduce_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("spec", [P("data"), P()], ids=["fsdp", "replicated"])
def test_shard_map_gathers_narrow_and_scatters_in_reduce_dtype(spec, inside, reduce_dtype):
    def local(w, x):
        w = lax.all_gather(w, "data", tiled=True) if spec else w
        return jnp.tanh(x @ w.T).sum()[None]

    def total(local):
        mapped = jax.shard_map(local, mesh=mesh(), in_specs=(spec, P("data")), out_specs=P("data"))
        return lambda w, x: mapped(w, x).sum()

    cast = autocast(get_policy("bf16", reduce_dtype=reduce_dtype))
    grad = jax.grad(total(cast(local)) if inside else cast(total(local)))
    jaxpr = jaxprs.trace(grad, W, X)
    assert gathered(grad) == ["bf16"] * bool(spec)
    assert jaxprs.operand_dtypes(jaxpr, "reduce_scatter", "psum_invariant") == {reduce_dtype}
    assert relative_error(jax.jit(grad)(W, X), jax.jit(jax.grad(total(local)))(W, X)) < 2.0**-6


def test_a_weight_that_is_also_read_in_float32_is_gathered_once():
    def local(w, x):
        w = lax.all_gather(w, "data", tiled=True)
        return (jnp.exp(w).sum() + (x @ w).sum())[None]

    specs = {"in_specs": P("data"), "out_specs": P("data")}
    mapped = jax.shard_map(autocast("bf16")(local), mesh=mesh(), **specs)
    assert gathered(mapped) == ["f32"]


def test_a_gathered_weight_keeps_its_custom_rule():
    halved = with_slope(lambda w: w, lambda w: 0.5)

    def grad(cast):
        local = cast(lambda w, x: x @ halved(lax.all_gather(w, "data", tiled=True)))
        mapped = jax.shard_map(local, mesh=mesh(), in_specs=P("data"), out_specs=P("data"))
        return jax.jit(jax.grad(lambda w: mapped(w, X).sum()))(W)

    assert relative_error(grad(autocast("bf16")), grad(lambda f: f)) < 2.0**-6
