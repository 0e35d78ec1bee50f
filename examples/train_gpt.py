"""Trains a character-level GPT in mixed precision, on all the devices that JAX finds.

python examples/train_gpt.py --precision=fp16
python examples/train_gpt.py --text=input.txt --steps=2000 --param_dtype=bf16 --state_dtype=bf16
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import char_gpt
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from absl import app, flags, logging
from checkpoints import CheckpointError, Checkpoints
from corpus import Corpus, TextError, read_text
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import autoprec

FLAGS = flags.FLAGS
autoprec.flags.DEFINE_policy("precision", "bf16", "How the model is cast.")
autoprec.flags.DEFINE_loss_scale("loss_scale", None, "The loss scale.")
flags.DEFINE_bool("delayed_scaling", False, "Scale --precision=fp8 by the last 16 steps.")
flags.DEFINE_enum("param_dtype", None, ["f32", "bf16", "fp16"], "How weights are stored.")
flags.DEFINE_enum("rounding", "kahan", ["kahan", "stochastic", "nearest"], "For 16-bit weights.")
flags.DEFINE_enum("state_dtype", "f32", ["f32", "bf16", "int8"], "How Adam's moments are stored.")
flags.DEFINE_integer("accumulate", 1, "Micro-batches to split each batch into.", lower_bound=1)
flags.DEFINE_string("text", None, "A text file to learn. By default, Python's own help pages.")
flags.DEFINE_string("encoding", None, "The encoding of --text, if it cannot be detected.")
flags.DEFINE_string("checkpoint_dir", None, "A folder to save in, and to resume from.")
flags.DEFINE_integer("checkpoint_every", 100, "Steps between checkpoints.", lower_bound=1)
flags.DEFINE_integer("steps", 700, "Optimizer steps.", lower_bound=1)
flags.DEFINE_integer("batch", 12, "Sequences in each step.", lower_bound=1)
flags.DEFINE_integer("context", 64, "Characters in each sequence.", lower_bound=1)
flags.DEFINE_integer("layers", 4, "Transformer blocks.", lower_bound=1)
flags.DEFINE_integer("heads", 4, "Attention heads.", lower_bound=1)
flags.DEFINE_integer("width", 128, "The size of the residual stream.", lower_bound=1)
flags.DEFINE_float("learning_rate", 1e-3, "The peak learning rate.", lower_bound=0)
flags.DEFINE_integer("sample", 300, "Characters to generate at the end.", lower_bound=0)
flags.DEFINE_integer("seed", 0, "Seeds the weights, the batches and the sample.", lower_bound=0)
flags.register_multi_flags_validator(
    ["width", "heads"], lambda f: f["width"] % f["heads"] == 0, "--heads must divide --width."
)
flags.register_multi_flags_validator(
    ["delayed_scaling", "precision"],
    lambda f: not f["delayed_scaling"] or f["precision"].compute == "fp8",
    "--delayed_scaling needs --precision=fp8.",
)


class State(NamedTuple):
    params: hk.Params
    opt_state: optax.OptState
    fp8_state: Any = None  # The histories of --delayed_scaling.


def make_policy() -> autoprec.Policy:
    policy = FLAGS.precision
    if FLAGS.param_dtype:
        policy = autoprec.get_policy(policy, param_dtype=FLAGS.param_dtype)
    if FLAGS.delayed_scaling:
        forward, backward = (autoprec.Scaled(dtype, history=16) for dtype in ("e4m3", "e5m2"))
        recipe = autoprec.FP8(inputs=forward, weights=forward, gradients=backward)
        policy = dataclasses.replace(policy, compute=recipe)
    return policy


def make_optimizer(policy: autoprec.Policy) -> optax.GradientTransformation:
    """Returns nanoGPT's AdamW recipe, wrapped for mixed precision."""
    rate = FLAGS.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(
        0,
        rate,
        warmup_steps=min(100, FLAGS.steps // 5),
        decay_steps=FLAGS.steps,
        end_value=rate / 10,
    )
    matrices = functools.partial(jax.tree.map, lambda p: p.ndim > 1)
    adamw = optax.adamw(schedule, b2=0.99, weight_decay=0.1, mask=matrices)
    return autoprec.optimizer(
        optax.chain(optax.clip_by_global_norm(1.0), adamw),
        policy,
        loss_scale=FLAGS.loss_scale,
        accumulate=FLAGS.accumulate,
        rounding=FLAGS.rounding,
        state_dtype=FLAGS.state_dtype,
    )


def token_losses(model: hk.Transformed, params: hk.Params, rows: jax.Array) -> jax.Array:
    logits = model.apply(params, None, rows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:])


def train_step(
    grad_fn: Callable[..., Any], tx: optax.GradientTransformation, state: State, rows: jax.Array
) -> tuple[State, jax.Array]:
    """Takes one micro-batch. The weights change on the last of each step."""
    params, opt_state, fp8_state = state
    if fp8_state is None:
        loss, grads = grad_fn(params, rows, opt_state=opt_state)
    else:
        (loss, grads), fp8_state = grad_fn(fp8_state, params, rows, opt_state=opt_state)
    updates, opt_state = tx.update(grads, opt_state, params)
    return State(optax.apply_updates(params, updates), opt_state, fp8_state), loss


def train(
    step_fn: Callable[..., Any], state: State, corpus: Corpus, batch: int, checkpoints: Checkpoints
) -> State:
    done, state = checkpoints.restore(state)
    if done:
        print(f"Resuming after step {done}.")
    with tqdm.trange(done, FLAGS.steps, initial=done, total=FLAGS.steps, unit="step") as progress:
        for step in progress:
            losses = []
            for rows in np.split(corpus.batch(batch, FLAGS.seed, step), FLAGS.accumulate):
                state, loss = step_fn(state, rows)
                losses.append(loss)
            if step % 10 == 0:  # Reading a value waits for the device.
                stats = autoprec.stats(state.opt_state)
                progress.set_postfix_str(
                    f"loss {np.mean(losses):.3f}, scale {stats.loss_scale:.10g}, "
                    f"skipped {stats.skipped}",
                    refresh=False,
                )
            if (step + 1) % FLAGS.checkpoint_every == 0 or step + 1 == FLAGS.steps:
                checkpoints.save(step + 1, state)
    return state


def evaluate(model: hk.Transformed, state: State, corpus: Corpus, by_row: NamedSharding) -> float:
    """Returns the mean loss on the whole held-out text."""

    @functools.partial(jax.jit, in_shardings=(None, by_row))
    def total(params: hk.Params, rows: jax.Array) -> jax.Array:
        return token_losses(model, params, rows.clip(0)).sum(where=rows[:, 1:] >= 0)

    batches = corpus.held_out_batches(16 * jax.device_count())
    return sum(float(total(state.params, rows)) for rows in batches) / (len(corpus.held_out) - 1)


def sample(model: hk.Transformed, state: State, corpus: Corpus) -> str:
    """Continues the start of the held-out text, and returns the new characters."""
    predict = jax.jit(lambda params, tokens: model.apply(params, None, tokens)[0, -1])
    rng = np.random.default_rng(FLAGS.seed)
    tokens = corpus.held_out[: corpus.context].tolist()
    for _ in range(FLAGS.sample):
        logits = np.asarray(predict(state.params, np.int32([tokens[-corpus.context :]])), float)
        tokens.append(np.argmax(logits / 0.8 + rng.gumbel(size=logits.shape)))
    return corpus.decode(tokens[corpus.context :])


def run() -> None:
    corpus = Corpus(read_text(FLAGS.text, FLAGS.encoding), FLAGS.context)
    config = char_gpt.Config(
        len(corpus.alphabet), FLAGS.layers, FLAGS.heads, FLAGS.width, FLAGS.context
    )
    policy = make_policy()
    model = autoprec.transform(lambda tokens: char_gpt.GPT(config)(tokens), policy)
    tx = make_optimizer(policy)
    grad_fn = autoprec.value_and_grad(lambda params, rows: token_losses(model, params, rows).mean())
    if FLAGS.delayed_scaling:
        grad_fn = autoprec.delayed_scaling(grad_fn)

    mesh = Mesh(jax.devices(), "data")
    everywhere = NamedSharding(mesh, PartitionSpec())
    by_row = NamedSharding(mesh, PartitionSpec("data"))
    parts = FLAGS.accumulate * mesh.size
    batch = -(-FLAGS.batch // parts) * parts
    if batch != FLAGS.batch:
        print(f"Using --batch={batch}, so that it splits over micro-batches and devices.")

    @functools.partial(jax.jit, out_shardings=everywhere)
    def init(key: jax.Array) -> State:
        rows = jnp.zeros((batch // FLAGS.accumulate, config.context + 1), jnp.int32)
        params = model.init(key, rows[:1, :-1])
        opt_state = tx.init(params)
        if FLAGS.delayed_scaling:
            return State(params, opt_state, grad_fn.init(params, rows, opt_state=opt_state))
        return State(params, opt_state)

    state = init(jax.random.key(FLAGS.seed))
    count = sum(p.size for p in jax.tree.leaves(state.params))
    size = sum(x.nbytes for x in jax.tree.leaves(state))
    print(f"{len(corpus.train):,} characters to train on, {config.vocabulary} distinct.")
    print(f"{count:,} parameters, {size / count:.2f} bytes each with the optimizer's state.")
    print(f"{policy} on {mesh.size} x {jax.devices()[0].device_kind}.")

    step_fn = jax.jit(
        functools.partial(train_step, grad_fn, tx),
        in_shardings=(everywhere, by_row),
        out_shardings=everywhere,
        donate_argnums=0,
    )
    meaning = {"alphabet": corpus.decode(list(range(config.vocabulary))), "heads": config.heads}
    with Checkpoints(FLAGS.checkpoint_dir, meaning) as checkpoints:
        state = train(step_fn, state, corpus, batch, checkpoints)

    stats = autoprec.stats(state.opt_state)
    print(f"Steps: {stats.applied} applied, {stats.skipped} skipped.")
    print(f"Loss scale {stats.loss_scale:.10g}")
    print(f"Validation loss {evaluate(model, state, corpus, by_row):.4f}")
    if FLAGS.sample:
        print(f"\n{sample(model, state, corpus)}")


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        sys.exit(f"Unexpected argument {argv[1]!r}. To learn a file, pass --text={argv[1]}.")
    try:
        run()
    except (TextError, CheckpointError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # The sample may not fit the terminal's encoding.
    logging.set_verbosity(logging.WARNING)
    app.run(main)
