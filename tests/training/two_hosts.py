"""One of two processes that share a sharded weight. The second overflows on the second step."""

import sys

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import autoprec


def main(address, rank):
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    assert (jax.device_count(), jax.local_device_count()) == (2, 1)
    mesh = Mesh(jax.devices(), "x")
    tx = autoprec.optimizer(optax.sgd(1.0), "fp16")
    grad_fn = autoprec.value_and_grad(lambda w, x: (w * x / 4).sum())

    def shared(value):
        local = np.float16([value])
        return jax.make_array_from_process_local_data(NamedSharding(mesh, P("x")), local)

    def step(carry, x):
        w, state = carry
        updates, state = tx.update(grad_fn(w, x, opt_state=state)[1], state, w)
        return optax.apply_updates(w, updates), state

    shapes = jax.eval_shape(lambda w: (w, tx.init(w)), shared(0))
    specs = jax.tree.map(lambda x: P("x") if x.ndim else P(), shapes)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(specs, P("x")), out_specs=specs)
    for how, fn in {"jit": step, "shard_map": mapped}.items():
        carry = jax.jit(lambda w: (w, tx.init(w)), out_shardings=shardings)(shared(0))
        for x in (4, 1000 if rank == 1 else 4, 4):  # 1000 overflows only once it is scaled.
            carry = jax.jit(fn)(carry, shared(x))
        stats = autoprec.stats(carry[1])
        print(
            f"{how}: w={carry[0].addressable_data(0).tolist()} applied={stats.applied} "
            f"skipped={stats.skipped} scale={stats.loss_scale}"
        )
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
