"""Scores a published Llama with the weights of `for_inference`, and with others' 4-bit roundings.

Every row runs under bf16 and keeps the head in 16 bits. Every 4-bit row takes 4.5 bits a weight.
"""

import argparse
import functools
import importlib
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from bitsandbytes import functional as bnb
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quant_primitives, quantize_, utils

import autoprec
from benchmarks import tables

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
corpus, llama_model, pretrained = map(
    importlib.import_module, ("corpus", "llama_model", "pretrained")
)

OURS = {"bf16": None, "int8": "int8", "fp8": "fp8", "int4": "int4", "nf4": "nf4"}


def _bitsandbytes(kind: str, w: torch.Tensor) -> torch.Tensor:
    """Blocks of 64, with a float32 scale."""
    return bnb.dequantize_4bit(*bnb.quantize_4bit(w, blocksize=64, quant_type=kind))


def _torchao_affine(w: torch.Tensor) -> torch.Tensor:
    """Groups of 64, with a bf16 scale and offset."""
    scales, zeros = utils.get_groupwise_affine_qparams(w, 4, 64)
    codes = utils.groupwise_affine_quantize_tensor_from_qparams(w, scales, zeros, 4, 64)
    return utils.groupwise_affine_dequantize_tensor_from_qparams(codes, scales, zeros, 4, 64)


def _torchao_affine_hqq(w: torch.Tensor) -> torch.Tensor:
    """The same, with the offsets that half-quadratic quantisation finds."""
    codes, scales, zeros, _ = quant_primitives._choose_qparams_and_quantize_affine_hqq(
        w, compute_dtype=torch.bfloat16, device="cpu", raw_output=True
    )
    groups = codes.reshape(len(w), -1, 64).float()
    return ((groups - zeros[..., None].float()) * scales[..., None].float()).reshape(w.shape)


def _torchao_symmetric(algorithm: str, w: torch.Tensor) -> torch.Tensor:
    """Groups of 32, with a bf16 scale."""
    layer = torch.nn.Linear(*w.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(w, requires_grad=False)
    how = {"granularity": PerGroup(32), "intx_choose_qparams_algorithm": algorithm}
    quantize_(layer, IntxWeightOnlyConfig(torch.int4, **how))
    return layer.weight.dequantize()


OTHERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "bitsandbytes_nf4": functools.partial(_bitsandbytes, "nf4"),
    "bitsandbytes_fp4": functools.partial(_bitsandbytes, "fp4"),
    "torchao_affine": _torchao_affine,
    "torchao_affine_hqq": _torchao_affine_hqq,
    "torchao_symmetric": functools.partial(_torchao_symmetric, "affine"),
    "torchao_symmetric_hqq": functools.partial(_torchao_symmetric, "hqq_scale_only"),
}


def token_losses(model: Any, batch: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1]), batch[:, 1:])


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [*OURS, *OTHERS]
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", help="a text file; by default, Python's own help pages")
    parser.add_argument("--batches", type=int, default=4, help="each of 4 x 256 tokens")
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    fields, weights, tokenizer = pretrained.read(args.model)
    load = functools.partial(llama_model.load, llama_model.read_config(fields))
    model = load(weights, lambda w: jnp.asarray(w, jnp.float32))
    ids = np.int32(tokenizer.encode(corpus.read_text(args.text)).ids)
    rows = np.random.default_rng(0).permutation(ids[: len(ids) // 257 * 257].reshape(-1, 257))
    batches = rows[: 4 * args.batches].reshape(-1, 4, 257)

    def losses(score: Callable[..., jax.Array], params: Any) -> np.ndarray:
        return np.array([score(params, batch) for batch in batches], np.float64)

    def rounded(row: str, name: str, w: np.ndarray) -> np.ndarray:
        if not name.endswith("_proj.weight"):
            return w
        return OTHERS[row](torch.tensor(np.float32(w)).bfloat16()).float().numpy()

    exact = losses(jax.jit(token_losses), model)
    narrow = jax.jit(autoprec.autocast("bf16")(token_losses))
    tables.heading(f"{exact.size} tokens", "Perplexity", "Change", "Nats per token")
    tables.row("float32", f"{np.exp(exact.mean()):.3f}", "", "")
    for row in args.rows:
        if row in OURS:
            prepare = autoprec.for_inference(token_losses, "bf16", OURS[row])
            serve, stored = prepare(model, batches[0])
            found = losses(jax.jit(serve), stored)
        else:
            theirs = {name: rounded(row, name, w) for name, w in weights.items()}
            found = losses(narrow, load(theirs, lambda w: jnp.asarray(w, jnp.float32)))
        change, moved = np.expm1(found.mean() - exact.mean()), np.abs(found - exact).mean()
        tables.row(row, f"{np.exp(found.mean()):.3f}", f"{change:+.2%}", f"{moved:.3f}")


if __name__ == "__main__":
    main()
