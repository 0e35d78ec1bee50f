"""Compiles the step of examples/finetune_llama.py for an H100, and prints the memory it takes.

It fails if QLoRA on Llama 3.1 8B misses its target.
"""

import argparse
import dataclasses
import functools
import importlib
import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import autoprec
from benchmarks import h100, tables, targets

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
example = importlib.import_module("finetune_llama")
llama = example.llama_model

BF16 = autoprec.Policy("bf16")
LEAN = autoprec.Policy("bf16", activation_dtype="bf16")
# The policy, the dtype of the frozen weights, and whether rows hold examples rather than a text.
ROWS = [
    (autoprec.Policy("f32", recompute=False), jnp.float32, False),  # As written, with no rewrite.
    (autoprec.Policy("f32"), jnp.float32, False),
    (BF16, jnp.bfloat16, False),
    (BF16, jnp.bfloat16, True),
]
LLAMA_8B = llama.Config(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    rms_norm_eps=1e-5,
    rope_theta=500000.0,
    rope_scaling=llama.RopeScaling(8.0, 1.0, 4.0, 8192),
    recompute_layers=True,
)


def mebibytes(
    config: Any,
    policy: autoprec.Policy,
    dtype: Any,
    batch: Any,
    rank: int,
    bits: str | None = None,
    state_dtype: str = "f32",
) -> tuple[float, float]:
    """Returns what the weights and the state take, and what the temporary buffers do."""

    def build() -> Any:
        model = llama.Llama(config, nnx.Rngs(0))
        nnx.update(model, optax.tree.cast(nnx.state(model), dtype))
        example.add_adapters(model, rank, nnx.Rngs(0))
        return model

    base = example.Base(model := nnx.eval_shape(build), policy, bits)
    adapters, weights = base.split(model)
    tx = example.make_optimizer(policy, rate=1e-3, steps=100, state_dtype=state_dtype)
    state = example.State(adapters, jax.eval_shape(tx.init, adapters))
    step = functools.partial(example.train_step, base, tx, 1)
    memory = h100.compiled(step, state, weights, batch, donate_argnums=0).memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return kept / 2**20, memory.temp_size_in_bytes / 2**20


def small(args: argparse.Namespace) -> None:
    config = llama.read_config(example.pretrained.read(args.model)[0])
    rows = jax.ShapeDtypeStruct((args.batch, args.context), jnp.int32)
    tables.heading("Policy", "Frozen weights", "Data", "Weights and state, MiB", "Temporaries, MiB")
    for policy, dtype, masked in ROWS:
        batch = example.Batch(rows, rows, rows, rows) if masked else example.Batch(rows, rows)
        sizes = (f"{x:.0f}" for x in mebibytes(config, policy, dtype, batch, 8))
        tables.row(str(policy), str(dtype.dtype), "examples" if masked else "text", *sizes)


def large(args: argparse.Namespace) -> bool:
    config = dataclasses.replace(LLAMA_8B, num_hidden_layers=args.layers)
    batch, met = example.Batch(*[jax.ShapeDtypeStruct((2, 2048), jnp.int32)] * 2), True
    tables.heading("Llama 3.1 8B", "Weights and state, MiB", "Temporaries, MiB", "In all, GiB")
    for name in args.bases:
        bits = None if name == "bf16" else name
        sizes = mebibytes(config, LEAN, jnp.bfloat16, batch, 16, bits, "int8")
        tables.row(name, *(f"{x:.0f}" for x in sizes), f"{sum(sizes) / 1024:.2f}")
        if name in ("int4", "nf4"):
            print(target := targets.Target(f"{name}, GiB", sum(sizes) / 1024, targets.QLORA_GIB))
            met &= target.met
    return met


def main() -> int:
    parser, sizes = argparse.ArgumentParser(description=__doc__), ["small", "8b"]
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sizes)
    parser.add_argument("--model", default=example.MODEL, help="the small model")
    parser.add_argument("--batch", type=int, default=8, help="of the small model")
    parser.add_argument("--context", type=int, default=1024, help="of the small model")
    parser.add_argument("--layers", type=int, default=32, help="of the 8B model")
    bases = ["bf16", *example.BASES]
    parser.add_argument("--bases", nargs="+", choices=bases, default=["int4"], help="of that too")
    args = parser.parse_args()
    h100.require(parser)
    if "small" in args.sizes:
        small(args)
    return int("8b" in args.sizes and not large(args))


if __name__ == "__main__":
    sys.exit(main())
