"""Fine-tunes a published Llama with LoRA on a text file, sharded over the devices that JAX finds.

python examples/finetune_llama.py --text=input.txt
python examples/finetune_llama.py --model=path/to/folder --precision=fp16 --checkpoint_dir=run
"""

import functools
import sys
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import llama_model
import numpy as np
import optax
import pretrained
import tqdm
from absl import app, flags, logging
from checkpoints import CheckpointError, Checkpoints
from corpus import TextError, Tokens, read_text
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import autoprec

FLAGS = flags.FLAGS
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def define_flags(values: flags.FlagValues) -> None:
    def define(kind: Any, name: str, default: Any, help: str, **bounds: Any) -> None:
        kind(name, default, help, flag_values=values, **bounds)

    text, count = flags.DEFINE_string, functools.partial(flags.DEFINE_integer, lower_bound=1)
    define(text, "model", MODEL, "A name on the Hugging Face hub, or a folder.")
    define(text, "text", None, "A text file to learn. By default, Python's own help pages.")
    define(text, "encoding", None, "The encoding of --text, if it cannot be detected.")
    define(autoprec.flags.DEFINE_policy, "precision", "bf16", "The policy: f32, bf16, fp16, ...")
    define(autoprec.flags.DEFINE_loss_scale, "loss_scale", None, "auto, dynamic, none or a number.")
    define(text, "checkpoint_dir", None, "A folder to save in, and to resume from.")
    define(count, "checkpoint_every", 20, "Steps between checkpoints.")
    define(count, "steps", 40, "Optimizer steps.")
    define(count, "batch", 4, "Sequences in each step.")
    define(count, "context", 128, "Tokens in each sequence.")
    define(count, "microbatches", 1, "Parts to split each batch into, to save memory.")
    define(count, "rank", 8, "The rank of the LoRA adapters.")
    define(count, "held_out", 4096, "Tokens to hold out from the end, up to a tenth of the text.")
    define(flags.DEFINE_float, "learning_rate", 1e-3, "The peak learning rate.", lower_bound=0)
    define(count, "sample", 40, "Tokens to generate at the end.", lower_bound=0)
    define(count, "seed", 0, "Seeds the adapters, the batches and the sample.", lower_bound=0)


class State(NamedTuple):
    """All that training changes, and so all that a checkpoint holds."""

    adapters: nnx.State
    opt_state: optax.OptState


def add_adapters(model: llama_model.Llama, rank: int, rngs: nnx.Rngs) -> None:
    """Wraps each linear layer of the blocks in LoRA, which adds nothing until it is trained."""
    for block in model.layers:
        for module in (block.self_attn, block.mlp):
            for name, layer in list(nnx.iter_children(module)):
                sizes = layer.in_features, rank, layer.out_features
                setattr(module, name, nnx.LoRA(*sizes, base_module=layer, rngs=rngs))


def token_losses(model: llama_model.Llama, rows: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(rows[:, :-1]), rows[:, 1:])


def train_step(
    graphdef: Any,
    policy: autoprec.Policy,
    tx: optax.GradientTransformation,
    microbatches: int,
    state: State,
    frozen: nnx.State,
    rows: jax.Array,
) -> tuple[State, jax.Array]:
    loss_fn = autoprec.autocast(policy)(lambda model, rows: token_losses(model, rows).mean())
    lora = nnx.DiffState(0, nnx.LoRAParam)
    grad_fn = autoprec.value_and_grad(loss_fn, lora, microbatches=microbatches)
    model = nnx.merge(graphdef, state.adapters, frozen)
    loss, grads = grad_fn(model, rows, opt_state=state.opt_state)
    updates, opt_state = tx.update(grads, state.opt_state, state.adapters)
    return State(optax.apply_updates(state.adapters, updates), opt_state), loss


def make_optimizer(policy: autoprec.Policy, rate: float, steps: int, loss_scale: Any) -> Any:
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 10, steps, rate / 10)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    return autoprec.optimizer(adam, policy, loss_scale=loss_scale)


def shard(mesh: Mesh, dtype: Any, vocabulary: int, weight: np.ndarray) -> jax.Array:
    """Gives each device a slice of a block's matrix, as FSDP does.

    The embeddings and the head stay whole, or the compiler would send the logits around instead.
    """
    split = weight.ndim > 1 and vocabulary not in weight.shape and len(weight) % mesh.size == 0
    spec = PartitionSpec("data") if split else PartitionSpec()
    return jax.device_put(np.asarray(weight, dtype), NamedSharding(mesh, spec))


def train(
    step_fn: Any, state: State, frozen: nnx.State, batches: Any, done: int, checkpoints: Checkpoints
) -> State:
    """Takes the steps that come after `done`."""
    print("Compiling the step.", flush=True)
    compiled = step_fn.lower(state, frozen, batches(done)).compile()
    memory = compiled.memory_analysis()
    print(
        f"On each device it takes {memory.argument_size_in_bytes / 2**20:,.0f} MiB of weights and "
        f"state, and {memory.temp_size_in_bytes / 2**20:,.0f} MiB of temporary buffers.",
        flush=True,
    )
    with tqdm.trange(done, FLAGS.steps, initial=done, total=FLAGS.steps, unit="step") as progress:
        for step in progress:
            state, loss = compiled(state, frozen, batches(step))
            skipped = autoprec.stats(state.opt_state).skipped
            progress.set_postfix_str(f"loss {loss:.3f}, skipped {skipped}", refresh=False)
            if (step + 1) % FLAGS.checkpoint_every == 0 or step + 1 == FLAGS.steps:
                checkpoints.save(step + 1, state)
    return state


def sample(model: Any, policy: Any, prompt: list[int], length: int, seed: int) -> list[int]:
    """Returns the prompt and its continuation. Padding at the end changes no earlier logit."""
    predict = jax.jit(autoprec.autocast(policy)(lambda model, tokens, i: model(tokens)[0, i]))
    rng, tokens = np.random.default_rng(seed), np.int32([prompt + [0] * length])
    for i in tqdm.trange(len(prompt), tokens.size, unit="token", leave=False):
        logits = np.asarray(predict(model, tokens, i - 1), float)
        tokens[0, i] = np.argmax(logits / 0.8 + rng.gumbel(size=logits.shape))
    return tokens[0].tolist()


def run() -> None:
    policy, text = FLAGS.precision, read_text(FLAGS.text, FLAGS.encoding)
    fields, weights, tokenizer = pretrained.read(FLAGS.model)
    config = llama_model.read_config(fields)
    if FLAGS.context > config.max_position_embeddings:
        sys.exit(f"--context is more than the model's {config.max_position_embeddings} tokens.")
    tokens = np.int32(tokenizer.encode(text).ids)
    if (tokens >= config.vocab_size).any():
        sys.exit(f"The tokenizer has more than the model's {config.vocab_size} tokens.")
    corpus = Tokens(tokens, FLAGS.context, FLAGS.held_out + 1)

    mesh = Mesh(jax.devices(), "data")
    everywhere = NamedSharding(mesh, PartitionSpec())
    by_row = NamedSharding(mesh, PartitionSpec("data"))
    parts = FLAGS.microbatches * mesh.size
    batch = -(-FLAGS.batch // parts) * parts
    if batch != FLAGS.batch:
        print(f"Using --batch={batch}, so that it splits over micro-batches and devices.")

    # Frozen weights stay in the checkpoint's dtype, except in a float32 run. Adapters are float32.
    dtype = policy.param_dtype or (np.float32 if policy.compute == "f32" else None)
    model = llama_model.load(
        config, weights, functools.partial(shard, mesh, dtype, config.vocab_size)
    )
    checksum = sum(zlib.crc32(weight.tobytes()) for weight in weights.values())
    del weights
    add_adapters(model, FLAGS.rank, nnx.Rngs(FLAGS.seed))
    graphdef, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
    tx = make_optimizer(policy, FLAGS.learning_rate, FLAGS.steps, FLAGS.loss_scale)
    state = jax.device_put(State(adapters, tx.init(adapters)), everywhere)
    sizes = [sum(x.size for x in jax.tree.leaves(tree)) for tree in (frozen, adapters)]
    print(f"{len(corpus.train):,} tokens to train on, {len(corpus.held_out) - 1:,} held out.")
    print(f"{sizes[0]:,} frozen parameters, and {sizes[1]:,} in adapters.")
    print(f"{policy} on {mesh.size} x {jax.devices()[0].device_kind}.", flush=True)

    @functools.partial(jax.jit, in_shardings=(None, None, by_row))
    @autoprec.autocast(policy)
    def total_loss(adapters: nnx.State, frozen: nnx.State, rows: jax.Array) -> jax.Array:
        losses = token_losses(nnx.merge(graphdef, adapters, frozen), jnp.maximum(rows, 0))
        return losses.sum(where=rows[:, 1:] >= 0)

    def held_out_loss(state: State) -> float:
        batches = tqdm.tqdm(corpus.held_out_batches(batch // FLAGS.microbatches), leave=False)
        total = sum(float(total_loss(state.adapters, frozen, rows)) for rows in batches)
        return total / (len(corpus.held_out) - 1)

    step = jax.jit(
        functools.partial(train_step, graphdef, policy, tx, FLAGS.microbatches),
        in_shardings=(everywhere, None, by_row),
        out_shardings=everywhere,
        donate_argnums=0,
    )
    meaning = {"the model's weights": checksum, "the text": zlib.crc32(tokens)}
    with Checkpoints(FLAGS.checkpoint_dir, meaning) as checkpoints:
        done, latest = checkpoints.restore(state)
        print(f"Held-out loss before {held_out_loss(state):.4f}", flush=True)
        if done:
            print(f"Resuming after step {done}.")
        batches = functools.partial(corpus.batch, batch, FLAGS.seed)
        state = train(step, latest, frozen, batches, done, checkpoints)

    stats = autoprec.stats(state.opt_state)
    print(f"Steps: {stats.applied} applied, {stats.skipped} skipped.")
    print(f"Held-out loss after {held_out_loss(state):.4f}", flush=True)
    if FLAGS.sample:
        model, prompt = nnx.merge(graphdef, state.adapters, frozen), corpus.held_out[:16].tolist()
        print(f"\n{tokenizer.decode(sample(model, policy, prompt, FLAGS.sample, FLAGS.seed))}")


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        sys.exit(f"Unexpected argument {argv[1]!r}. To learn a file, pass --text={argv[1]}.")
    try:
        run()
    except (TextError, CheckpointError, pretrained.ModelError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # The sample may not fit the terminal's encoding.
    logging.set_verbosity(logging.WARNING)
    define_flags(FLAGS)
    app.run(main)
