"""Checks that XLA's H100 compiler keeps the rounding of 16-bit weights: `make test-h100`.

Each step is compiled for an H100. The optimised HLO then runs on the CPU with the offending
optimisation switched off, so that any rounding which is missing was removed by the H100 compile.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxlib import _hlo, _jax, xla_client  # JAX has no public way to run HLO text.

import autoprec
from benchmarks import h100

STEPS, RATE = 64, 2.0**-14  # Each step is too small for either format, and their sum is not.


def as_compiled_for_h100(fn, *args):
    """Returns a function that runs on the CPU what the H100 compiler made of `fn`."""

    def with_inputs(*args):  # Or jit would drop the unused ones.
        return fn(*args), args

    hlo = h100.compile_cost(with_inputs, *args).hlo
    # The CPU compiler wants to choose its own fusions and layouts.
    hlo = re.sub(r" fusion\((.*?)\), kind=\w+, calls=", r" call(\1), to_apply=", hlo)
    hlo = re.sub(r", (sharding|backend_config|metadata|frontend_attributes)=.*}\n", "\n", hlo)
    types = dict(re.findall(r"(%\S+) = (\w+)\[", hlo))

    def spell_out(bitcast):
        dtype, shape, operand = bitcast.groups()
        op = "reshape" if types[operand] == dtype else "bitcast-convert"
        return f"= {dtype}{shape} {op}({operand})"

    hlo = re.sub(r"= (\w+)(\S+) bitcast\((%[^)]+)\)", spell_out, hlo)
    proto = _hlo.hlo_module_from_text(hlo).as_serialized_hlo_module_proto()
    options = xla_client.CompileOptions()
    options.env_option_overrides = [("xla_allow_excess_precision", False)]
    cpu = jax.devices("cpu")[0]
    program = cpu.client.compile_and_load(_jax.mlir.hlo_to_stablehlo(proto), [cpu], options)
    results = jax.tree.structure(jax.eval_shape(with_inputs, *args))
    return lambda *args: results.unflatten(program.execute(jax.tree.leaves(args)))[0]


def train(step, carry, grads):
    for _ in range(STEPS):
        carry = step(carry, grads)
    return carry


def check_naive_compensation_is_erased():
    def step(carry, grads):
        exact = carry[0].astype(jnp.float32) + carry[1] - RATE * grads
        rounded = exact.astype(jnp.bfloat16)
        return rounded, exact - rounded.astype(jnp.float32)

    start, grads = (jnp.ones(4096, jnp.bfloat16), jnp.zeros(4096)), jnp.ones(4096)
    assert (train(step, start, grads)[0] == 1 - STEPS * RATE).all()
    assert (train(as_compiled_for_h100(step, start, grads), start, grads)[0] == 1).all()
    print("bfloat16, compensation written with casts: erased, so the weights never move")


def check_rounding_is_kept(dtype, rounding, compile=as_compiled_for_h100):
    inner = optax.sgd(RATE / 2, momentum=0.5)
    tx = autoprec.optimizer(inner, "bf16", rounding=rounding, state_dtype="bf16")

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    w, grads = jnp.ones(4096, dtype), jnp.linspace(0.5, 1.5, 4096)
    start = w, tx.init(w)
    found = train(compile(step, start, grads), start, grads)
    # Op by op, there is nothing for a compiler to remove. The products are exact, so fused
    # multiply-adds change nothing either.
    for a, b in zip(*map(jax.tree.leaves, (found, train(step, start, grads))), strict=True):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
    moved = 1 - np.float64(found[0]).mean()
    assert abs(moved / (STEPS * RATE) - 1) < 0.1, moved
    print(f"{w.dtype}, {rounding}: kept, bit for bit; the weights moved by {moved:.5f}")


if __name__ == "__main__":
    check_naive_compensation_is_erased()
    for dtype in (jnp.bfloat16, jnp.float16):
        for rounding in ("kahan", "stochastic"):
            check_rounding_is_kept(dtype, rounding)
