"""Teaches a published Llama a preference, with DPO (Rafailov et al., 2023) and LoRA.

python examples/dpo_llama.py
python examples/dpo_llama.py --pairs=pairs.jsonl --context=256
"""

import functools
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import llama_model
import numpy as np
import optax
import pretrained
import prompts
from absl import app, flags, logging
from batches import Batch, Examples
from corpus import TextError, read_text
from finetune_llama import MODEL, add_adapters, frozen_dtype, make_optimizer, total_loss
from flax import nnx
from llama_model import Llama

import autoprec

FLAGS = flags.FLAGS
HINT = 'Write one object on each line, as in {"prompt": "2+2=", "chosen": "4", "rejected": "5"}.'


def define_flags(values: flags.FlagValues) -> None:
    text = functools.partial(flags.DEFINE_string, flag_values=values)
    count = functools.partial(flags.DEFINE_integer, lower_bound=1, flag_values=values)
    number = functools.partial(flags.DEFINE_float, lower_bound=0, flag_values=values)
    text("model", MODEL, "A name on the Hugging Face hub, or a folder.")
    text("pairs", None, 'A JSONL file with "prompt", "chosen" and "rejected". By default, sums.')
    text("encoding", None, "The encoding of that file, if it cannot be detected.")
    flags.DEFINE_bool("skip_long", False, "Leave out pairs beyond --context.", flag_values=values)
    autoprec.flags.DEFINE_policy("precision", "bf16", "f32, bf16, fp16, ...", flag_values=values)
    count("steps", 8, "Optimizer steps.")
    count("evaluate_every", 4, "Steps between scores on the held-out pairs.")
    count("batch", 4, "Pairs in each step.")
    count("context", 64, "Tokens for a prompt and one answer.")
    count("rank", 8, "The rank of the LoRA adapters.")
    number("beta", 0.1, "The larger it is, the closer the model stays to the reference.")
    number("learning_rate", 2e-4, "The peak learning rate.")


def margins(model: Llama, reference: Llama, batch: Batch, beta: float) -> jax.Array:
    """Returns each pair's chosen reward less its rejected one. Rows alternate between the two."""
    log_p, log_p_reference = (-total_loss(m, batch, axis=1) for m in (model, reference))
    chosen, rejected = beta * (log_p - log_p_reference).reshape(-1, 2).T
    return chosen - rejected


def dpo_loss(model: Llama, reference: Llama, batch: Batch, beta: float) -> jax.Array:
    return -jax.nn.log_sigmoid(margins(model, reference, batch, beta)).mean()


def interleave(chosen: Batch, rejected: Batch) -> Batch:
    return jax.tree.map(lambda a, b: np.stack([a, b], 1).reshape(-1, a.shape[1]), chosen, rejected)


def sums() -> str:
    """Returns pairs that prefer the answer to a sum over a refusal."""
    terms = np.random.default_rng(0).permutation(list(np.ndindex(13, 13)))
    pairs = ((f"Q: What is {a} + {b}?\nA:", f" It is {a + b}.", " Ask a friend.") for a, b in terms)
    return "\n".join(json.dumps({"prompt": p, "chosen": c, "rejected": r}) for p, c, r in pairs)


def read_pairs(tokenizer: Any, ends: list[int]) -> list[Examples]:
    """Returns the chosen answers and the rejected ones, which serve their rows in one order."""
    text = sums() if FLAGS.pairs is None else read_text(FLAGS.pairs, FLAGS.encoding)
    parse = functools.partial(prompts.parse, text, FLAGS.pairs or "sums", tokenizer, ends)
    sides = parse("chosen", HINT), parse("rejected", HINT)
    longer = [max(pair, key=lambda x: x.size) for pair in zip(*sides, strict=True)]
    lines = {x.line for x in prompts.fitting(longer, FLAGS.context, skip_long=FLAGS.skip_long)}
    kept = ([x for x in side if x.line in lines] for side in sides)
    # A limit on held-out tokens would split the two sides at different pairs.
    return [Examples(side, FLAGS.context, sys.maxsize, ends, pack=False) for side in kept]


def run() -> None:
    policy, beta = FLAGS.precision, FLAGS.beta
    fields, weights, tokenizer = pretrained.read(FLAGS.model)
    config = llama_model.read_config(fields)
    sides = read_pairs(tokenizer, prompts.end_tokens(fields))
    llama_model.check_fit(config, FLAGS.context, np.concatenate([side.tokens for side in sides]))
    held_out = list(map(interleave, *(side.held_out_batches(FLAGS.batch) for side in sides)))
    real = np.concatenate([batch.documents[::2, 0] > 0 for batch in held_out])  # Not padding.

    model = llama_model.load(config, weights, lambda x: jnp.asarray(x, frozen_dtype(policy)))
    add_adapters(model, FLAGS.rank, nnx.Rngs(0))
    reference = nnx.clone(model)  # It shares the weights, and its adapters go on adding nothing.
    tx = make_optimizer(policy, FLAGS.learning_rate, FLAGS.steps)
    opt_state = tx.init(nnx.state(model, nnx.LoRAParam))
    evaluate = jax.jit(autoprec.autocast(policy)(margins))
    grad_fn = autoprec.value_and_grad(
        autoprec.autocast(policy)(dpo_loss), nnx.DiffState(0, nnx.LoRAParam)
    )

    @jax.jit
    def train_step(model: Llama, reference: Llama, opt_state: Any, batch: Batch) -> tuple[Any, Any]:
        _, grads = grad_fn(model, reference, batch, beta, opt_state=opt_state)
        adapters = nnx.state(model, nnx.LoRAParam)
        updates, opt_state = tx.update(grads, opt_state, adapters)
        return optax.apply_updates(adapters, updates), opt_state

    print(f"{policy}, with {real.sum()} pairs held out.", flush=True)
    for step in range(FLAGS.steps + 1):
        if step:
            batch = interleave(*(side.batch(FLAGS.batch, 0, step - 1) for side in sides))
            adapters, opt_state = train_step(model, reference, opt_state, batch)
            nnx.update(model, adapters)
        if step % FLAGS.evaluate_every == 0 or step == FLAGS.steps:
            x = np.concatenate([evaluate(model, reference, b, beta) for b in held_out])[real]
            print(f"Step {step}: margin {x.mean():.4f}, accuracy {(x > 0).mean():.0%}", flush=True)


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        sys.exit(f"Unexpected argument {argv[1]!r}. To learn a file, pass --pairs={argv[1]}.")
    try:
        run()
    except (TextError, pretrained.ModelError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    define_flags(FLAGS)
    app.run(main)
