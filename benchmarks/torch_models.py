"""The benchmark's models in torch, on the same parameters, to time under `torch.autocast`.

They use torch's own norms, losses and convolutions. Attention is written out, or `fused` by
`scaled_dot_product_attention`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional


def gpt(config: Any, params: Any, text: torch.Tensor, fused: bool) -> torch.Tensor:
    def norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, gain.shape, gain, eps=1e-5)

    def dense(x: torch.Tensor, p: Any) -> torch.Tensor:
        return functional.linear(x, p[0].T, p[1])

    x = functional.embedding(text[:, :-1], params["tokens"]) + params["positions"]
    for p in params["blocks"]:
        qkv = dense(norm(x, p["ln1"]), p["qkv"]).chunk(3, -1)
        x = x + dense(_attend(*(a.unflatten(-1, (config.heads, -1)) for a in qkv), fused), p["out"])
        h = functional.gelu(dense(norm(x, p["ln2"]), p["up"]), approximate="tanh")
        x = x + dense(h, p["down"])
    return _cross_entropy(norm(x, params["ln"]) @ params["tokens"].T, text[:, 1:])


def llama(config: Any, params: Any, text: torch.Tensor, fused: bool) -> torch.Tensor:
    head_size = config.width // config.heads
    frequencies = 10000.0 ** -(torch.arange(0, head_size, 2, device=text.device) / head_size)
    angles = torch.arange(config.context, device=text.device)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()

    def norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, gain.shape, gain, eps=1e-5)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        left, right = x.chunk(2, -1)
        return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)

    x = functional.embedding(text[:, :-1], params["tokens"])
    for p in params["blocks"]:
        h = norm(x, p["ln1"])
        q, k, v = ((h @ p[name]).unflatten(-1, (-1, head_size)) for name in "qkv")
        k, v = (a.repeat_interleave(config.heads // config.kv_heads, 2) for a in (rotate(k), v))
        x = x + _attend(rotate(q), k, v, fused) @ p["out"]
        h = norm(x, p["ln2"])
        x = x + (functional.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]
    return _cross_entropy(norm(x, params["ln"]) @ params["head"], text[:, 1:])


def resnet(config: Any, params: Any, batch: Any, fused: bool) -> torch.Tensor:
    """Pads evenly, as torchvision does. That equals Haiku's padding on images of odd size."""

    def layer(x: torch.Tensor, conv: str, norm: str, stride: int = 1) -> torch.Tensor:
        w, p = params[f"res_net/~/{conv}"]["w"], params[f"res_net/~/{norm}"]
        x = functional.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2)
        scale, offset = p["scale"].flatten(), p["offset"].flatten()
        return functional.batch_norm(x, None, None, scale, offset, training=True)

    images, labels, _ = batch
    x = layer(images.permute(0, 3, 1, 2), "initial_conv", "initial_batchnorm", 2).relu()
    x = functional.max_pool2d(x, 3, 2, 1)
    for group, blocks in enumerate(config.blocks):
        for block in range(blocks):
            at = f"block_group_{group}/~/block_{block}/~/"
            stride = 2 if group and not block else 1
            h = layer(x, at + "conv_0", at + "batchnorm_0").relu()
            h = layer(h, at + "conv_1", at + "batchnorm_1", stride).relu()
            if not block:
                x = layer(x, at + "shortcut_conv", at + "shortcut_batchnorm", stride)
            x = (x + layer(h, at + "conv_2", at + "batchnorm_2")).relu()
    head = params["res_net/~/logits"]
    return _cross_entropy(functional.linear(x.mean((2, 3)), head["w"].T, head["b"]), labels)


LOSSES = {
    **dict.fromkeys(("gpt2", "gpt2_long", "gpt", "scanned"), gpt),
    **dict.fromkeys(("llama_128k", "llama"), llama),
    "resnet50": resnet,
}


def convert(config: Any, params: Any, batch: Any, device: str) -> tuple[Any, Any]:
    """Returns JAX's parameters and batch as tensors, laid out as torch is fastest."""

    def tensor(x: Any) -> torch.Tensor:
        out = torch.tensor(np.asarray(x), device=device)
        return out if out.is_floating_point() else out.long()

    def parameter(x: Any) -> torch.Tensor:
        out = tensor(x)
        if out.ndim == 4:
            out = out.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        return out.requires_grad_()

    if getattr(config, "scan", False):  # A torch model loops over separate layers.
        layers = range(config.layers)
        blocks = [jax.tree.map(lambda x, i=i: x[i], params["blocks"]) for i in layers]
        params = {**params, "blocks": blocks}
    return jax.tree.map(parameter, params), jax.tree.map(tensor, batch)


def step(
    name: str, config: Any, params: Any, batch: Any, *, device: str, fused: bool, compiled: bool
) -> Callable[[], float]:
    """Returns a function that takes one gradient under bf16 autocast and waits for the device."""
    params, batch = convert(config, params, batch, device)
    loss_fn = functools.partial(LOSSES[name], config, fused=fused)
    if compiled:
        # Making a cache key searches every module, and Haiku raises there if Flax is absent.
        torch.compiler.config.force_disable_caches = True
        loss_fn = torch.compile(loss_fn, dynamic=False)
    torch.backends.cudnn.benchmark = True  # XLA autotunes its convolutions too.
    leaves = jax.tree.leaves(params)

    def run() -> float:
        with torch.autocast(device, torch.bfloat16):
            loss = loss_fn(params, batch)
        torch.autograd.grad(loss, leaves)
        return loss.item()  # The copy queues behind the backward pass.

    return run


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, fused: bool) -> torch.Tensor:
    if fused:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return out.transpose(1, 2).flatten(2)
    scores = torch.einsum("bthd,bshd->bhts", q, k) * q.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    weights = scores.masked_fill(future, -1e30).softmax(-1)
    return torch.einsum("bhts,bshd->bthd", weights, v).flatten(2)


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
