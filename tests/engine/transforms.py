"""Ways to wrap a function of two square matrices that leave its result unchanged."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from autoprec._cast.region import SCALED


def normal(seed, *shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def relative_error(actual, expected):
    actual, expected = (np.asarray(a).astype(np.float64) for a in (actual, expected))
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def vmap(f):
    return lambda x, w: jax.vmap(f, (0, None))(x[None], w)[0]


def scan(f):
    return lambda x, w: lax.scan(lambda x, w: (f(x, w), None), x, w[None])[0]


def while_loop(f):
    return lambda x, w: lax.while_loop(
        lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1], w)), (0, x)
    )[1]


def cond(f):
    return lambda x, w: lax.cond(jnp.all(w == w), f, lambda x, w: x, x, w)


def custom_jvp(f):
    g = jax.custom_jvp(lambda x, w: f(x, w))
    g.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return g


def custom_vjp(f):
    g = jax.custom_vjp(lambda x, w: f(x, w))
    g.defvjp(lambda x, w: (f(x, w), (x, w)), lambda saved, ct: jax.vjp(f, *saved)[1](ct))
    return g


def shard_map(f):
    """Each of two devices takes a copy of `x`."""
    mesh = Mesh(np.array(jax.devices()[:2]), ("devices",))
    mapped = jax.shard_map(
        lambda x, w: f(x[0], w)[None],
        mesh=mesh,
        in_specs=(P("devices"), P()),
        out_specs=P("devices"),
    )
    return lambda x, w: mapped(jnp.stack([x, x]), w).mean(0)


def pmap(f):
    return lambda x, w: jax.pmap(f, in_axes=(0, None))(jnp.stack([x, x]), w).mean(0)


TRANSFORMS = {
    "plain": lambda f: f,
    "jit": lambda f: jax.jit(lambda x, w: f(x, w)),
    "vmap": vmap,
    "scan": scan,
    "while": while_loop,
    "cond": cond,
    "remat": lambda f: jax.checkpoint(lambda x, w: f(x, w)),
    "custom_jvp": custom_jvp,
    "custom_vjp": custom_vjp,
    "shard_map": shard_map,
    "pmap": pmap,
}


def under_a_loss_scale(f):
    """Returns `f` as `autoprec.value_and_grad` traces it for an optimizer that scales the loss."""

    def traced(*args, **kwargs):
        with SCALED(True):
            return f(*args, **kwargs)

    return traced
