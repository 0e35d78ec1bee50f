"""Fine-tunes a published Llama with LoRA, on a text or on prompts and their answers.

python examples/finetune_llama.py --text=input.txt
python examples/finetune_llama.py --examples=questions.jsonl --pack
python examples/finetune_llama.py --base=int4 --recompute_layers
python examples/finetune_llama.py --model=path/to/folder --precision=fp16 --checkpoint_dir=run
"""

import dataclasses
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
import prompts
import tqdm
from absl import app, flags, logging
from batches import Batch, Examples, Text
from checkpoints import CheckpointError, Checkpoints
from corpus import TextError, read_text
from flax import nnx
from frozen import Base
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sampling import sample

import autoprec

FLAGS = flags.FLAGS
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASES = ["int8", "fp8", "int4", "nf4"]


def define_flags(values: flags.FlagValues) -> None:
    def define(kind: Any, name: str, default: Any, help: str, **bounds: Any) -> None:
        kind(name, default, help, flag_values=values, **bounds)

    text, count = flags.DEFINE_string, functools.partial(flags.DEFINE_integer, lower_bound=1)
    define(text, "model", MODEL, "A name on the Hugging Face hub, or a folder.")
    define(text, "text", None, "A text file to learn. By default, Python's own help pages.")
    define(text, "examples", None, 'Or a JSONL file, of lines like {"prompt": ..., "answer": ...}.')
    define(text, "encoding", None, "The encoding of that file, if it cannot be detected.")
    define(flags.DEFINE_bool, "pack", False, "Put several examples in a sequence, not one each.")
    define(flags.DEFINE_bool, "skip_long", False, "Leave out examples that exceed --context.")
    define(autoprec.flags.DEFINE_policy, "precision", "bf16", "The policy: f32, bf16, fp16, ...")
    define(autoprec.flags.DEFINE_loss_scale, "loss_scale", None, "auto, dynamic, none or a number.")
    choose = functools.partial(flags.DEFINE_enum, flag_values=values)
    choose("base", None, BASES, "Quantise the frozen weights to this.")
    choose("state_dtype", "f32", ["f32", "bf16", "int8"], "How Adam's moments are stored.")
    define(flags.DEFINE_bool, "recompute_layers", False, "Run each layer twice, to save memory.")
    define(text, "checkpoint_dir", None, "A folder to save in, and to resume from.")
    define(count, "checkpoint_every", 20, "Steps between checkpoints.")
    define(count, "steps", 40, "Optimizer steps.")
    define(count, "batch", 4, "Sequences in each step.")
    define(count, "context", 128, "Tokens in each sequence.")
    define(count, "microbatches", 1, "Parts to split each batch into, to save memory.")
    define(count, "rank", 8, "The rank of the LoRA adapters.")
    define(count, "held_out", 4096, "Tokens to hold out from the end, up to a tenth of the file.")
    define(flags.DEFINE_float, "learning_rate", 1e-3, "The peak learning rate.", lower_bound=0)
    define(count, "sample", 40, "The most tokens to generate at the end.", lower_bound=0)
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


def total_loss(model: llama_model.Llama, batch: Batch, axis: int | None = None) -> jax.Array:
    logits = model(batch.tokens, batch.documents, batch.positions)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(batch.targets, 0))
    return losses.sum(axis, where=batch.targets >= 0)


def mean_loss(model: llama_model.Llama, batch: Batch) -> jax.Array:
    # With micro-batches, autoprec counts over the whole batch, so each target weighs the same.
    return total_loss(model, batch) / (batch.targets >= 0).sum()


def train_step(
    base: Base,
    tx: optax.GradientTransformation,
    microbatches: int,
    state: State,
    frozen: Any,
    batch: Batch,
) -> tuple[State, jax.Array]:
    loss_fn = base.running(mean_loss)
    grad_fn = autoprec.value_and_grad(loss_fn, microbatches=microbatches, batch_argnums=2)
    loss, grads = grad_fn(state.adapters, frozen, batch, opt_state=state.opt_state)
    updates, opt_state = tx.update(grads, state.opt_state, state.adapters)
    return State(optax.apply_updates(state.adapters, updates), opt_state), loss


def make_optimizer(policy: autoprec.Policy, rate: float, steps: int, **options: Any) -> Any:
    schedule = optax.warmup_cosine_decay_schedule(rate / 10, rate, steps // 10, steps, rate / 10)
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    return autoprec.optimizer(adam, policy, **options)


def frozen_dtype(policy: autoprec.Policy) -> Any:
    """Returns the dtype for the frozen weights, or None to keep the checkpoint's."""
    return policy.param_dtype or (np.float32 if policy.compute == "f32" else None)


def shard(mesh: Mesh, vocabulary: int, weight: Any) -> jax.Array:
    """Gives each device a slice of a block's matrix, as FSDP does.

    The embeddings and the head stay whole, or the compiler would send the logits around instead.
    """
    split = weight.ndim > 1 and vocabulary not in weight.shape and len(weight) % mesh.size == 0
    spec = PartitionSpec("data") if split else PartitionSpec()
    return jax.device_put(weight, NamedSharding(mesh, spec))


def train(
    step_fn: Any, state: State, frozen: Any, batches: Any, done: int, checkpoints: Checkpoints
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


def read_data(text: str, tokenizer: Any, fields: dict[str, Any]) -> Text | Examples:
    """Returns what to learn from a file's text, for a model with this tokenizer and config.json."""
    if FLAGS.examples is None:
        return Text(np.int32(tokenizer.encode(text).ids), FLAGS.context, FLAGS.held_out)
    ends = prompts.end_tokens(fields)
    examples = prompts.parse(text, FLAGS.examples, tokenizer, ends)
    examples = prompts.fitting(examples, FLAGS.context, skip_long=FLAGS.skip_long)
    return Examples(examples, FLAGS.context, FLAGS.held_out, ends, pack=FLAGS.pack)


def run() -> None:
    path = FLAGS.text if FLAGS.examples is None else FLAGS.examples
    policy, text = FLAGS.precision, read_text(path, FLAGS.encoding)
    fields, weights, tokenizer = pretrained.read(FLAGS.model)
    config = llama_model.read_config(fields)
    config = dataclasses.replace(config, recompute_layers=FLAGS.recompute_layers)
    data = read_data(text, tokenizer, fields)
    llama_model.check_fit(config, FLAGS.context, data.tokens)

    mesh = Mesh(jax.devices(), "data")
    everywhere = NamedSharding(mesh, PartitionSpec())
    by_row = NamedSharding(mesh, PartitionSpec("data"))
    parts = FLAGS.microbatches * mesh.size
    batch = -(-FLAGS.batch // parts) * parts
    if batch != FLAGS.batch:
        print(f"Using --batch={batch}, so that it splits over micro-batches and devices.")

    model = llama_model.load(config, weights, lambda x: np.asarray(x, frozen_dtype(policy)))
    checksum = sum(zlib.crc32(weight.tobytes()) for weight in weights.values())
    del weights
    add_adapters(model, FLAGS.rank, nnx.Rngs(FLAGS.seed))
    base = Base(model, policy, FLAGS.base)
    adapters, frozen = base.split(model)
    frozen = jax.tree.map(functools.partial(shard, mesh, config.vocab_size), frozen)
    del model
    options = {"loss_scale": FLAGS.loss_scale, "state_dtype": FLAGS.state_dtype}
    tx = make_optimizer(policy, FLAGS.learning_rate, FLAGS.steps, **options)
    state = jax.device_put(State(adapters, tx.init(adapters)), everywhere)
    sizes = [sum(x.size for x in jax.tree.leaves(tree)) for tree in (base.shapes, adapters)]
    print(data.summary)
    print(f"{sizes[0]:,} frozen parameters, and {sizes[1]:,} in adapters.")
    print(f"{policy} on {mesh.size} x {jax.devices()[0].device_kind}.", flush=True)

    evaluate = jax.jit(base.running(total_loss), in_shardings=(None, None, by_row))

    def held_out_loss(state: State) -> float:
        batches = data.held_out_batches(batch // FLAGS.microbatches)
        totals = (evaluate(state.adapters, frozen, x) for x in tqdm.tqdm(batches, leave=False))
        return sum(map(float, totals)) / sum((x.targets >= 0).sum() for x in batches)

    step = jax.jit(
        functools.partial(train_step, base, tx, FLAGS.microbatches),
        in_shardings=(everywhere, None, by_row),
        out_shardings=everywhere,
        donate_argnums=0,
    )
    meaning = {"the model's weights": checksum, "the text": data.checksum}
    meaning |= {"--base": FLAGS.base} if FLAGS.base else {}
    with Checkpoints(FLAGS.checkpoint_dir, meaning) as checkpoints:
        done, latest = checkpoints.restore(state)
        print(f"Held-out loss before {held_out_loss(state):.4f}", flush=True)
        if done:
            print(f"Resuming after step {done}.")
        batches = functools.partial(data.batch, batch, FLAGS.seed)
        state = train(step, latest, frozen, batches, done, checkpoints)

    stats = autoprec.stats(state.opt_state)
    print(f"Steps: {stats.applied} applied, {stats.skipped} skipped.")
    print(f"Held-out loss after {held_out_loss(state):.4f}", flush=True)
    if FLAGS.sample:
        decode = jax.jit(base.running(llama_model.Llama.decode))
        decode = functools.partial(decode, state.adapters, frozen)
        tokens = sample(decode, config, data.prompt, FLAGS.sample, FLAGS.seed, data.ends)
        print(f"\n{tokenizer.decode(tokens)}")


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        sys.exit(f"Unexpected argument {argv[1]!r}. To learn a file, pass --text={argv[1]}.")
    if FLAGS.text is not None and FLAGS.examples is not None:
        sys.exit("A run learns one file. Pass either --text or --examples.")
    if FLAGS.examples is None and (FLAGS.pack or FLAGS.skip_long):
        sys.exit("--pack and --skip_long apply to prompts and answers. Pass those with --examples.")
    if FLAGS.base and FLAGS.precision.compute_dtype == jnp.float32:
        sys.exit("--base stores weights for 16-bit matmuls. Pass --precision=bf16 or fp16.")
    try:
        run()
    except (TextError, CheckpointError, pretrained.ModelError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # The sample may not fit the terminal's encoding.
    logging.set_verbosity(logging.WARNING)
    define_flags(FLAGS)
    app.run(main)
