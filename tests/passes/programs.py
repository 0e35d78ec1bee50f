"""Draws random programs, and compares each rewrite of them with `recompute=False`, row by row.

python -m tests.passes.programs 0 2000    # Runs these seeds, and prints those that fail.
"""

import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import autoprec

ROWS, WIDTH = 32, 16


def with_slope(primal, slope):
    f = jax.custom_jvp(primal)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * slope(primals[0])))
    return f


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


def top(h):
    return h.max(-1, keepdims=True)


def pool(h):
    return lax.reduce_window(h, -np.inf, lax.max, (1, 3), (1, 1), "SAME")


def batch_norm(h, p):
    mean = h.mean(0, keepdims=True)
    return (h - mean) * (p["gain"] * lax.rsqrt((h * h).mean(0, keepdims=True) - mean**2 + 0.1))


RELUS = {
    "relu": lambda h, p: jax.nn.relu(h),
    "maximum": lambda h, p: jnp.maximum(h, 0),
    "maximum_left": lambda h, p: jnp.maximum(0.0, h),
    "where_above": lambda h, p: jnp.where(h > 0, h, 0),
    "where_from": lambda h, p: jnp.where(h >= 0, h, jnp.zeros_like(h)),
    "where_below": lambda h, p: jnp.where(h < 0, 0, h),
    "times_mask": lambda h, p: h * (h > 0),
    "clip": lambda h, p: jnp.clip(h, 0),
}
# Each takes a branch, and a wrong one moves a whole element or row.
DECISIONS = {
    **RELUS,
    "relu6": lambda h, p: jax.nn.relu6(4 * h) / 4,
    "leaky": lambda h, p: jax.nn.leaky_relu(h, 0.25),
    "abs": lambda h, p: abs(h),
    "threshold": lambda h, p: jnp.where(h > 0.3, h, -h),
    "larger": lambda h, p: jnp.maximum(h, h[:, ::-1] * 0.7),
    "pool": lambda h, p: pool(h),
    "relu_pool": lambda h, p: pool(jax.nn.relu(h)),
    "maximum_pool": lambda h, p: pool(jnp.maximum(h, 0)),
    "is_max": lambda h, p: jnp.where(h == top(h), h, 0),
    "from_max": lambda h, p: jnp.where(h - top(h) >= 0, h, h / 4),
    "above_min": lambda h, p: (h - h.min(-1, keepdims=True) + 0.01) ** 1.5 / 2,
    "over_max": lambda h, p: h / (top(abs(h)) + 0.5),
    "top_k": lambda h, p: jnp.where(h >= lax.top_k(h, 3)[0][:, -1:], h, 0),
    "top_k_of_abs": lambda h, p: jnp.where(abs(h) >= lax.top_k(abs(h), 2)[0][:, -1:], h, 0),
    "sort": lambda h, p: jnp.sort(h),
    "median": lambda h, p: jnp.where(h > jnp.sort(h)[:, 7:8], h, 0),
    "argmax": lambda h, p: h * jax.nn.one_hot(h.argmax(-1), WIDTH),
    "guarded_root": lambda h, p: jnp.where(h > 0, jnp.sqrt(jnp.where(h > 0, h, 1) + 0.1), 0),
    "floor": lambda h, p: h * jnp.floor(2 * h) / 2,
    "sign_clipped": lambda h, p: with_slope(jnp.sign, lambda x: abs(x) < 1)(h) * h,
    "sign_straight": lambda h, p: with_slope(jnp.sign, jnp.ones_like)(h) + h,
    "relu_surrogate": lambda h, p: with_slope(jax.nn.relu.fun, jax.nn.sigmoid)(h),
}
SMOOTH = {
    "bias": lambda h, p: h + p["bias"],
    "gain": lambda h, p: h * p["gain"],
    "gelu": lambda h, p: jax.nn.gelu(h),
    "gate": lambda h, p: jax.nn.silu(h) * h[:, ::-1] / 2,
    "softplus": lambda h, p: jax.nn.softplus(h),
    "layer_norm": lambda h, p: jax.nn.standardize(h, epsilon=0.1) * p["gain"],
    "rms_norm": lambda h, p: h * lax.rsqrt((h * h).mean(-1, keepdims=True) + 0.1),
    "batch_norm": batch_norm,
    "softmax": lambda h, p: 4 * jax.nn.softmax(h),
    "log_softmax": lambda h, p: jax.nn.log_softmax(h) + 2,
    "cumsum": lambda h, p: jnp.cumsum(h, 1) / 3,
    "custom_vjp": lambda h, p: halved_gradient(h),
}
OPS = DECISIONS | SMOOTH
WRAPPERS = {
    "plain": lambda f: f,
    "jit": lambda f: jax.jit(lambda *args: f(*args)),
    "remat": lambda f: jax.checkpoint(lambda *args: f(*args)),
    "scan": lambda f: lambda h, p: lax.scan(lambda h, _: (f(h, p), None), h, length=1)[0],
}


def draw(seed):
    """Returns a program's description: its chain, its shape, its policy and its derivative."""
    rng = random.Random(seed)
    chain = [rng.choice(list(rng.choice([RELUS, DECISIONS, SMOOTH, SMOOTH]))) for _ in range(4)]
    program = {
        "chain": chain[: rng.randint(1, 4)],
        "shape": rng.choice(["layer", "layer", "skip", "two_readers", "loss"]),
        "wrapper": rng.choice(["plain", "plain", *WRAPPERS]),
        "compute": rng.choice(["bf16", "bf16", "fp16"]),
        "narrow": rng.random() < 0.3,
        "second": rng.random() < 0.25,
    }
    if program["second"] and program["wrapper"] == "scan" and jax.__version_info__ < (0, 11):
        program["wrapper"] = "jit"  # Its scan drops custom rules from a second derivative.
    return program


def build(chain, shape, wrapper, **_):
    """Returns a function with one result a row. Every decision reads the same first matmul."""

    def layer(x, p):
        h = first = x @ p["in"]
        for name in chain:
            h = OPS[name](h, p)
        if shape == "loss":
            return h * p["gain"]
        out = h @ p["out"]
        return {"skip": out + h + first, "two_readers": out + jnp.tanh(h) @ p["in"]}.get(shape, out)

    return lambda x, p: (WRAPPERS[wrapper](layer)(x, p) * p["bias"]).sum(-1)


def failure(seed):
    """Returns what is wrong with one program, or ""."""
    program, rng = draw(seed), np.random.default_rng(seed)
    shapes = {"in": (WIDTH, WIDTH), "out": (WIDTH, WIDTH), "bias": (WIDTH,), "gain": (WIDTH,)}
    p = {name: np.float32(rng.normal(size=s) / 4 ** (len(s) - 1)) for name, s in shapes.items()}
    x, direction = np.float32(rng.normal(size=(2, ROWS, WIDTH)))
    x[0] = 0  # A row of ties, where each spelling has a derivative of its own.
    compute = program["compute"]
    activations = compute if program["narrow"] else "f32"

    def run(recompute):
        policy = autoprec.get_policy(compute, activation_dtype=activations, recompute=recompute)
        f = autoprec.autocast(policy)(build(**program))

        def first(x, p):
            rows, pullback = jax.vjp(f, x, p)
            dx, dp = pullback(direction[:, 0])
            return {"value": rows[:, None], "gradient": dx, "weights": dp["out"].reshape(1, -1)}

        def second(x, p):
            return {"second": jax.grad(lambda x: (first(x, p)["gradient"] * direction).sum())(x)}

        return jax.jit(second if program["second"] else first)(x, p)

    return mismatch(run(True), run(False), program)


def mismatch(actual, expected, program):
    """Returns which of some matrices differs in a row, or ""."""
    for name, want in expected.items():
        if not np.isfinite(actual[name])[np.isfinite(want)].all():
            return f"{name} is not finite: {program}"
        # A row's roundings add up to a few times 2^-8 of its size, or of a usual row's if its own
        # terms cancel. One wrong branch in 16 moves it by about a quarter.
        sizes, errors = (
            np.linalg.norm(np.nan_to_num(a), axis=1) for a in (want, actual[name] - want)
        )
        worst = (errors / (sizes + sizes.mean() + 1e-6)).max()
        if worst > 2.0**-4:
            return f"{name} is off by {worst:.3f} in one row: {program}"
    return ""


def main(failure, seeds):
    failed = 0
    for seed in seeds:
        if problem := failure(seed):
            print(seed, problem, flush=True)
            failed += 1
        if seed % 100 == 0:
            jax.clear_caches()
            print(f"seed {seed}", file=sys.stderr, flush=True)
    print(f"{failed} of {len(seeds)} programs failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(failure, range(*map(int, sys.argv[1:])))
