"""Compiles the step of examples/finetune_llama.py for an H100, and prints the memory it takes."""

import argparse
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
from benchmarks import h100

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
example = importlib.import_module("finetune_llama")

# The policy, the dtype of the frozen weights, and whether rows hold examples rather than a text.
ROWS = [
    (autoprec.Policy("f32", recompute=False), jnp.float32, False),  # As written, with no rewrite.
    (autoprec.Policy("f32"), jnp.float32, False),
    (autoprec.Policy("bf16"), jnp.bfloat16, False),
    (autoprec.Policy("bf16"), jnp.bfloat16, True),
]


def compile_step(config: Any, policy: autoprec.Policy, dtype: Any, batch: Any) -> Any:
    def build() -> Any:
        model = example.llama_model.Llama(config, nnx.Rngs(0))
        nnx.update(model, optax.tree.cast(nnx.state(model), dtype))
        example.add_adapters(model, 8, nnx.Rngs(0))
        return model

    graphdef, adapters, frozen = nnx.split(nnx.eval_shape(build), nnx.LoRAParam, ...)
    tx = example.make_optimizer(policy, rate=1e-3, steps=100, loss_scale=None)
    state = example.State(adapters, jax.eval_shape(tx.init, adapters))
    step = functools.partial(example.train_step, graphdef, policy, tx, 1)
    return h100.compiled(step, state, frozen, batch, donate_argnums=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=example.MODEL)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--context", type=int, default=1024)
    args = parser.parse_args()
    h100.require(parser)
    config = example.llama_model.read_config(example.pretrained.read(args.model)[0])
    rows = jax.ShapeDtypeStruct((args.batch, args.context), jnp.int32)
    print("| Policy | Frozen weights | Data | Weights and state, MiB | Temporary buffers, MiB |")
    for policy, dtype, masked in ROWS:
        batch = example.Batch(rows, rows, rows, rows) if masked else example.Batch(rows, rows)
        memory = compile_step(config, policy, dtype, batch).memory_analysis()
        sizes = memory.argument_size_in_bytes / 2**20, memory.temp_size_in_bytes / 2**20
        data = "examples" if masked else "text"
        print(
            f"| {policy} | {dtype.dtype} | {data} | {sizes[0]:.0f} | {sizes[1]:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
