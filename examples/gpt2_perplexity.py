"""Scores GPT-2's published weights in each precision, then lets audit mend those that fall short.

python examples/gpt2_perplexity.py
python examples/gpt2_perplexity.py --model=openai-community/gpt2 --text=input.txt --tokens=4096
python examples/gpt2_perplexity.py --serve --policies=bf16,fp16
"""

import functools
import sys
from collections.abc import Callable

import gpt2_model
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from corpus import TextError, read_text

import autoprec

FLAGS = flags.FLAGS
flags.DEFINE_string(
    "model", "distilbert/distilgpt2", "A name on the Hugging Face hub, or a folder."
)
flags.DEFINE_string("text", None, "A text file to score. By default, Python's own help pages.")
flags.DEFINE_string("encoding", None, "The encoding of --text, if it cannot be detected.")
flags.DEFINE_integer("context", 128, "Tokens in each sequence.", lower_bound=1)
flags.DEFINE_integer("tokens", 2048, "Tokens to score.", lower_bound=1)
flags.DEFINE_integer("batch", 4, "Sequences in a batch. audit gets one more batch.", lower_bound=1)
flags.DEFINE_list("policies", ["bf16", "fp16", "fp8"], "The policies to compare with float32.")
flags.DEFINE_bool("serve", False, "Also score the weights that for_inference stores. No audit.")
flags.DEFINE_float("tolerance", 0.005, "How far from float32's perplexity a policy may be.")
flags.register_validator("tolerance", lambda value: value > 0, "--tolerance must be positive.")

Scorer = Callable[[hk.Params, np.ndarray], jax.Array]


def token_losses(params: hk.Params, batch: np.ndarray, config: gpt2_model.Config) -> jax.Array:
    """Returns the cross-entropy of each token of `batch` but the first of each row."""
    logits = hk.transform(gpt2_model.forward).apply(params, None, batch[:, :-1], config)
    # Only the naive casts produce 16-bit logits, and even they deserve an accurate loss.
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), batch[:, 1:])


def all_losses(score: Scorer, params: hk.Params, batches: np.ndarray) -> np.ndarray:
    compiled = jax.jit(score)
    return np.array([compiled(params, batch) for batch in batches], np.float64)


def make_batches(ids: list[int]) -> np.ndarray:
    """Returns batches from all over the text: one for audit, then those to score."""
    count = 1 + -(-FLAGS.tokens // (FLAGS.batch * FLAGS.context))
    rows = np.array(ids[: len(ids) - len(ids) % (FLAGS.context + 1)], np.int32)
    rows = rows.reshape(-1, FLAGS.context + 1)
    if len(rows) < count * FLAGS.batch:
        needed = count * FLAGS.batch * (FLAGS.context + 1)
        sys.exit(
            f"The text has {len(ids)} tokens, and these flags need {needed}. "
            "Pass a longer --text, or a smaller --tokens, --batch or --context."
        )
    chosen = np.random.default_rng(0).permutation(rows)[: count * FLAGS.batch]
    return chosen.reshape(count, FLAGS.batch, -1)


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Flags look like --text={argv[1]}.")
    logging.set_verbosity(logging.WARNING)
    try:
        policies = {name: autoprec.get_policy(name) for name in FLAGS.policies}
        text = read_text(FLAGS.text, FLAGS.encoding)
        config, params, tokenize = gpt2_model.load(FLAGS.model)
    except (TextError, ValueError) as error:
        sys.exit(str(error))
    if FLAGS.context > config.n_positions:
        sys.exit(f"--context={FLAGS.context} is more than the model's {config.n_positions}.")
    for_audit, batches = np.split(make_batches(tokenize(text)), [1])
    score = functools.partial(token_losses, config=config)

    # Without this, a GPU would take float32 to mean TF32.
    with jax.default_matmul_precision("highest"):
        reference = all_losses(score, params, batches)

    def show(name: str, losses: np.ndarray) -> float:
        """Errors cancel in a perplexity, so this also prints how far the average token moved."""
        change = np.expm1(losses.mean() - reference.mean())
        moved = np.abs(losses - reference).mean()
        print(f"{name:24}{np.exp(losses.mean()):10.3f}{change:+10.2%}{moved:16.4f}", flush=True)
        return abs(change)

    print(f"{FLAGS.model} on {reference.size} tokens")
    print(f"{'':24}{'Perplexity':>10}{'Change':>10}{'Nats per token':>16}")
    show("f32", reference)
    missed = {}
    for name, policy in policies.items():
        error = show(name, all_losses(autoprec.autocast(policy)(score), params, batches))
        if FLAGS.serve:
            for bits in (None, "int8", "fp8", "int4", "nf4"):
                serve, weights = autoprec.for_inference(score, policy, bits)(params, batches[0])
                size = sum(x.nbytes for x in jax.tree.leaves(weights)) / 2**20
                show(f"  {bits or 'served'}, {size:.0f} MiB", all_losses(serve, weights, batches))
        elif not error <= FLAGS.tolerance:
            missed[name] = policy
    for dtype in (jnp.bfloat16, jnp.float16):
        narrow = jax.tree.map(lambda weight, dtype=dtype: weight.astype(dtype), params)
        show(f"all weights in {dtype.dtype.name}", all_losses(score, narrow, batches))

    def batch_perplexity(params: hk.Params, batch: np.ndarray) -> jax.Array:
        return jnp.exp(score(params, batch).mean())

    for name, policy in missed.items():
        print(f"\n{name} is off by more than {FLAGS.tolerance:.1%}. Auditing it.", flush=True)
        audit = autoprec.audit(batch_perplexity, policy, tolerance=FLAGS.tolerance, argnums=None)
        report = audit(params, for_audit[0])
        print(report)
        if report.policy is not None:
            mended = autoprec.autocast(report.policy)(score)
            share = autoprec.explain(mended, argnums=None)(params, batches[0]).narrow_share
            print(f"\nOn the text that audit did not see, with {share:.0%} of matmul FLOPs narrow:")
            show(f"{name}, audited", all_losses(mended, params, batches))


if __name__ == "__main__":
    app.run(main)
