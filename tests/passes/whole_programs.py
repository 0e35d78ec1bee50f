"""Draws whole programs, with attention and a head, and moves a piece of each into a call.

Each is checked row by row against float32, run op by op. Moving the piece, or writing `with` for
the decorator, must change no matmul's precision and lose no fusion.

python -m tests.passes.whole_programs 0 2000    # Runs these seeds, and prints those that fail.
"""

import contextlib
import functools
import math
import random
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import autoprec
from autoprec._passes.attention import choice
from autoprec._passes.loss_head import cuts, finding
from tests.engine.transforms import under_a_loss_scale
from tests.passes import programs

BATCH, TIME, WIDTH, VOCAB, EXPERTS = 2, 24, programs.WIDTH, 136, 6


def has_8_of_each(roles):
    return min(math.prod(axis.size for axis in axes) for axes in (roles.rows, roles.keys)) >= 8


@contextlib.contextmanager
def low_thresholds():
    with (
        mock.patch.multiple(finding, MIN_CLASSES=64, MIN_LOGITS=4096),
        mock.patch.multiple(cuts, MIN_ROWS=4),
        mock.patch.multiple(choice, _kernel_gains=has_8_of_each, _blocks_gain=has_8_of_each),
    ):
        yield


def with_rule(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, dots: jax.jvp(f, xs, dots))
    return g


def by_hand(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def ahead():
    return jnp.arange(TIME)[:, None] - jnp.arange(TIME)


def picked(log_probs, y):
    return -jnp.take_along_axis(log_probs, y[..., None], -1)[..., 0]


LABELS = {
    "none": lambda a: a,
    "copy": jnp.array,
    "name": lambda a: checkpoint_name(a, "a"),
    "device_put": jax.device_put,
    "barrier": lax.optimization_barrier,
    "shared_barrier": lambda a: lax.optimization_barrier((a, jnp.ones(2)))[0],
    "einsum": lambda a: jnp.einsum("b...,b->b...", a, jnp.linspace(0.5, 1, BATCH)),
}
MASKS = {
    "none": lambda s, y: s,
    "causal": lambda s, y: jnp.where(jnp.tri(TIME, dtype=bool), s, -1e30),
    "window": lambda s, y: jnp.where((ahead() >= 0) & (ahead() < 5), s, -jnp.inf),
    "added": lambda s, y: s + jnp.where(ahead() >= 0, 0, -1e9),
    "alibi": lambda s, y: s - abs(ahead()) / 8,
    "padding": lambda s, y: jnp.where((ahead() >= 0) & (y % 4 > 0)[:, None, None], s, -1e9),
    "segments": lambda s, y: jnp.where(y[:, None, :, None] % 2 == y[:, None, None] % 2, s, -1e9),
    "capped": lambda s, y: 2 * jnp.tanh(s / 2),
}
SOFTMAXES = {
    "library": jax.nn.softmax,
    "by_hand": by_hand,
    "by_its_log": lambda s: jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True)),
    "own_rule": with_rule(by_hand),
}
LOSSES = {
    "integer": optax.softmax_cross_entropy_with_integer_labels,
    "picked": lambda z, y: picked(jax.nn.log_softmax(z), y),
    "one_hot": lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, VOCAB)),
    "z_loss": lambda z, y: picked(jax.nn.log_softmax(z), y) + jax.nn.logsumexp(z, -1) ** 2 / 9,
    "own_rule": lambda z, y: picked(with_rule(lambda a: jax.nn.log_softmax(a))(z), y),
    "shifted": lambda z, y: jnp.pad(
        picked(jax.nn.log_softmax(z[:, :-1]), y[:, 1:]), [(0, 0), (0, 1)]
    ),
}
TOTALS = {
    "mean": lambda rows, y: rows.mean(),
    "masked": lambda rows, y: jnp.where(y % 3 > 0, rows, 0).sum() / (y % 3 > 0).sum(),
    "none_left": lambda rows, y: jnp.nan_to_num(jnp.where(y < 0, rows, 0).sum() / (y < 0).sum()),
    "root": lambda rows, y: jnp.sqrt(rows.mean()),
    "per_sequence": lambda rows, y: jax.nn.log_sigmoid(-rows.mean(1)).sum(),
    "softmax": lambda rows, y: (jax.nn.softmax(rows.ravel() / 9) * rows.ravel()).sum(),
    "shares": lambda rows, y: (with_rule(lambda a: a / a.sum())(rows) * rows).sum(),
    "running": lambda rows, y: jnp.cumsum(rows, 1).mean(),
}
METRICS = {
    "none": lambda z: [],
    "largest": lambda z: [z.max(-1)],
    "top_k": lambda z: [lax.top_k(z, 3)[0].sum(-1)],
    "entropy": lambda z: [(jax.nn.softmax(z) * z).sum(-1)],
}
CALLS = {
    "jit": lambda f: jax.jit(lambda *args: f(*args)),
    "checkpoint": lambda f: jax.checkpoint(lambda *args: f(*args)),
    "both": lambda f: jax.jit(jax.checkpoint(lambda *args: f(*args))),
    "scan": lambda f: lambda *args: jax.tree.map(
        lambda a: a[0], lax.scan(lambda _, __: (None, f(*args)), None, length=1)[1]
    ),
    # These keep their own structure, so they may hide a pattern but must not change a precision.
    "long_scan": lambda f: lambda *args: jax.tree.map(
        lambda a: a[1], lax.scan(lambda _, __: (None, f(*args)), None, length=2)[1]
    ),
    "cond": lambda f: lambda s, p, y: lax.cond(y[0, 0] >= 0, f, f, s, p, y),
}  # fmt: skip
KEEP_FUSION = ("jit", "checkpoint", "both", "scan")


def draw(seed):
    """Returns a program's description."""
    rng = random.Random(seed)
    kinds = [programs.RELUS, programs.DECISIONS, programs.SMOOTH, programs.SMOOTH]
    # An exact test for a maximum after arithmetic is one that XLA itself can miss.
    chain = [rng.choice(list(rng.choice(kinds))) for _ in range(rng.randint(0, 2))]
    chain = chain[:1] + [name for name in chain[1:] if name not in ("is_max", "from_max")]
    chain = [name for name in chain if "softmax" not in name]  # It would be one more attention.
    tables = {"mask": MASKS, "softmax": SOFTMAXES, "loss": LOSSES, "total": TOTALS}
    tables |= {"metric": METRICS, "on_scores": LABELS, "on_logits": LABELS}
    return {name: rng.choice(list(table)) for name, table in tables.items()} | {
        "chain": chain,
        "parts": [x for x in ("router", "attention", "mlp", "head") if rng.random() < 0.6],
        "call": rng.choice([*KEEP_FUSION, *CALLS]),
        "span": sorted((rng.random(), rng.random())),
        "block": rng.choice(["decorator", "with"]),
        "compute": rng.choice(["bf16", "bf16", "fp16"]),
        "narrow": rng.random() < 0.25,
        "loss_scale": rng.random() < 0.5,
    }


def dot(name, *args):
    with jax.named_scope(name):
        return jnp.einsum(*args)


def stages(program):
    """Returns the program as steps `(state, params, labels) -> state`, each a place to cut it."""

    def step(reads, writes, f):
        def run(state, p, y):
            state = dict(state)
            given = [state[x] if x.isupper() else state.pop(x) for x in reads.split()]
            return state | dict(zip(writes.split(), f(*given, p, y), strict=True))

        return run

    def each_row(f):
        return lambda h, p, y: [f(h.reshape(-1, WIDTH), p).reshape(h.shape)]

    def heads(a):
        return a.reshape(BATCH, TIME, 2, -1)

    def routed(h, scores, p, y):
        least = lax.top_k(scores, 2)[0][..., -1:]
        return [
            h * (1 + jnp.where(scores >= least, jnp.tanh(scores), 0).sum(-1, keepdims=True) / 4)
        ]

    # The first matmul is exact, so no rounding comes before a decision. Names in capitals stay.
    steps = [step("x", "H", lambda x, p, y: [dot("first", "btd,de->bte", x, p["exact"])])]
    steps += [step("H", "H", each_row(programs.OPS[name])) for name in program["chain"]]
    parts = {
        "router": [
            step("H", "s", lambda h, p, y: [
                dot("router", "btd,de->bte", h + p["noise"], p["router"])
            ]),
            step("H s", "H", routed),
        ],
        "attention": [
            step("H", "q k v", lambda h, p, y: [
                heads(dot(x, "btd,de->bte", jnp.tanh(h), p[x])) for x in "qkv"
            ]),
            step("q k", "s", lambda q, k, p, y: [dot("scores", "bthd,bshd->bhts", q, k) / 3]),
            step("s", "s", lambda s, p, y: [LABELS[program["on_scores"]](s)]),
            step("s", "s", lambda s, p, y: [MASKS[program["mask"]](s, y)]),
            step("s", "s", lambda s, p, y: [SOFTMAXES[program["softmax"]](s)]),
            step("H s v", "H", lambda h, s, v, p, y: [
                h + dot("mix", "bhts,bshd->bthd", s, v).reshape(h.shape)
            ]),
        ],
        "mlp": [
            step("H", "u", lambda h, p, y: [dot("up", "btd,de->bte", jnp.tanh(h), p["up"])]),
            step("u", "u", lambda u, p, y: [jax.nn.gelu(u)]),
            step("H u", "H", lambda h, u, p, y: [h + dot("down", "bte,de->btd", u, p["up"])]),
        ],
        "head": [
            step("H", "z", lambda h, p, y: [dot("head", "btd,vd->btv", jnp.tanh(h), p["head"])]),
            step("z", "z", lambda z, p, y: [LABELS[program["on_logits"]](z)]),
            step("z", "ROWS metrics", lambda z, p, y: [
                LOSSES[program["loss"]](z, y), METRICS[program["metric"]](z)
            ]),
        ],
    }  # fmt: skip
    steps += [x for name in program["parts"] for x in parts[name]]
    if "head" not in program["parts"]:
        steps.append(step("H", "ROWS", lambda h, p, y: [jax.nn.softplus(h * p["gain"]).sum(-1)]))
    return [*steps, step("ROWS", "total", lambda rows, p, y: [TOTALS[program["total"]](rows, y)])]


def build(program, policy=None, *, moved=False):
    """Returns the function from (x, params, labels) to a loss, its rows and any metrics."""
    steps = stages(program)

    def chained(steps):
        def run(state, p, y):
            for step in steps:
                state = step(state, p, y)
            return state

        return run

    if moved:
        start, end = (int(x * len(steps)) for x in program["span"])
        steps[start : end + 1] = [CALLS[program["call"]](chained(steps[start : end + 1]))]

    def results(state):
        return state["total"], [state["ROWS"], *state.get("metrics", [])]

    def in_a_block(x, p, y):
        states = [{"x": x}]  # It holds every value, as a block's locals would.
        with autoprec.autocast(policy):
            for step in steps:
                states.append(step(states[-1], p, y))
        return results(states[-1])

    def plain(x, p, y):
        return results(chained(steps)({"x": x}, p, y))

    if policy is None:
        return plain
    return in_a_block if moved and program["block"] == "with" else autoprec.autocast(policy)(plain)


def arguments(seed):
    rng = np.random.default_rng(seed)
    shapes = {"router": (WIDTH, EXPERTS), "up": (WIDTH, 3 * WIDTH), "head": (VOCAB, WIDTH)}
    shapes |= dict.fromkeys("qkv", (WIDTH, WIDTH)) | {"bias": (WIDTH,), "gain": (WIDTH,)}
    shapes["noise"] = BATCH, TIME, WIDTH  # No two experts tie, even for a row of zeros.
    p = {
        name: np.float32(rng.normal(size=s) / (4 if len(s) == 2 else 1))
        for name, s in shapes.items()
    }
    p["exact"] = np.float32(rng.permutation(np.eye(WIDTH)) * rng.choice([-1, 1, 2], WIDTH))
    x = rng.normal(size=(BATCH, TIME, WIDTH))
    x = np.where(abs(x) < 2**-6, 1, x).astype(jnp.bfloat16).astype(np.float32)  # Exact in fp16 too.
    return x, p, rng.integers(0, VOCAB, (BATCH, TIME), np.int32)


def with_gradients(f):
    def step(x, p, y):
        (total, rows), (dx, dp) = jax.value_and_grad(f, (0, 1), has_aux=True)(x, p, y)
        weights = {f"gradient of {name}": dp[name].reshape(1, -1) for name in ("v", "up", "head")}
        rows = {f"result {i}": a.reshape(-1, 1) for i, a in enumerate([total, *rows])}
        return rows | weights | {"gradient": dx.reshape(-1, WIDTH)}

    return step


def decisions(f, args):
    """Returns the format and the rule of each matmul, and the patterns that were fused."""
    report = autoprec.explain(f, argnums=None)(*args)
    named = ("first", "router", "q", "k", "v", "scores", "mix", "up", "down", "head")
    matmuls = {
        (op.module, op.dtype, op.use) for op in report.ops if op.is_matmul and op.module in named
    }
    fused = {x.name for x in report.rewrites} & {"attention", "loss_head"}
    return matmuls, fused - {x.name for x in report.duplicates}


def policy_of(program, **options):
    compute = program["compute"]
    activations = compute if program["narrow"] else "f32"
    return autoprec.get_policy(compute, activation_dtype=activations, **options)


def mismatch(program, args, **options):
    """Returns what differs from float32, or ""."""
    step = with_gradients(build(program, policy_of(program, **options), moved=True))
    step = under_a_loss_scale(step) if program["loss_scale"] else step
    # LLVM's optimiser takes the time, and XLA's own passes are the ones that drop roundings.
    quickly = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    actual, plain = quickly(step)(*args), with_gradients(build(program))
    # Float32 itself has two answers for the sign of a GELU that underflows: compiled, and op by op.
    problem = programs.mismatch(actual, plain(*args), program)
    return problem and programs.mismatch(actual, quickly(plain)(*args), program) and problem


@low_thresholds()
def failure(seed):
    """Returns what is wrong with one program, or ""."""
    program, args = draw(seed), arguments(seed)
    (matmuls, fused), (moved, kept) = (
        decisions(build(program, policy_of(program), moved=x), args) for x in (False, True)
    )
    patterns = {"attention": "attention", "head": "loss_head"}
    if fused != {patterns[x] for x in program["parts"] if x in patterns}:
        return f"only {fused} are fused: {program}"
    if matmuls != moved:
        return f"moving a piece changes {matmuls ^ moved}: {program}"
    # The manual's exception: a maximum must agree with the sliced logits that a block holds.
    selects = program["metric"] in ("largest", "top_k")
    whole = selects and (program["block"], program["loss"]) == ("with", "shifted")
    if (fused ^ kept) - ({"loss_head"} if whole else set()) and program["call"] in KEEP_FUSION:
        return f"moving a piece changes {fused ^ kept}: {program}"
    problem = mismatch(program, args)
    # Where a row's terms cancel, bf16's own roundings can pass the bound. They do so without any
    # rewrite too, and shrink in fp16, as a wrong branch does not.
    if problem and program["compute"] == "bf16" and mismatch(program, args, recompute=False):
        return mismatch(program | {"compute": "fp16"}, args)
    return problem


if __name__ == "__main__":
    programs.main(failure, range(*map(int, sys.argv[1:])))
