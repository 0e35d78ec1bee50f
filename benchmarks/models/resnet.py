"""Haiku's own ResNet-50, training with BatchNorm."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import haiku as hk
import jax
import jmp

from benchmarks.models.base import F32, UNCAST, Model, normal_like, with_jmp


@dataclasses.dataclass(frozen=True)
class Config:
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    channels: tuple[int, ...] = (256, 512, 1024, 2048)
    classes: int = 1000
    pixels: int = 224
    batch: int = 64


@hk.without_apply_rng
@hk.transform_with_state
def network(config: Config, images: jax.Array) -> jax.Array:
    net = hk.nets.ResNet(config.blocks, config.classes, channels_per_group=config.channels)
    return net(images, is_training=True)


def init(config: Config, key: jax.Array) -> tuple[Any, Any]:
    key, image_key, label_key = jax.random.split(key, 3)
    images = jax.random.normal(image_key, (config.batch, config.pixels, config.pixels, 3))
    labels = jax.random.randint(label_key, (config.batch,), 0, config.classes)
    shapes, state = jax.eval_shape(lambda: network.init(key, config, images))

    # Haiku starts the classifier and each block's last gain at 0, which zeroes most gradients.
    def scaled(module: str, name: str, noise: jax.Array) -> jax.Array:
        if name == "w":
            return noise * (noise.size / noise.shape[-1]) ** -0.5
        gain = 0.2 if module.endswith("batchnorm_2") else 1.0
        return gain * (0.1 * noise + (name == "scale"))

    params = hk.data_structures.map(scaled, normal_like(shapes, key, std=1.0))
    return params, (images, labels, jax.tree.map(jax.numpy.zeros_like, state))


def loss(config: Config, params: Any, batch: Any) -> jax.Array:
    images, labels, state = batch
    logits, _ = network.apply(params, state, config, images)
    return UNCAST.cross_entropy(logits, labels)


def loss_with_policies(policies: Mapping[type, str], *args: Any) -> jax.Array:
    with contextlib.ExitStack() as stack:
        for cls, policy in policies.items():
            stack.enter_context(hk.mixed_precision.push_policy(cls, jmp.get_policy(policy)))
        return loss(*args).astype(F32)


# torch.autocast narrows convolutions and linear layers. Its batch norm computes in float32 and
# returns its input's dtype, so ReLUs, pooling and the residual stream are all in 16 bits.
_TORCH = {
    hk.Conv2D: "p=f32,c=bf16,o=bf16",
    hk.BatchNorm: "p=f32,c=f32,o=bf16",
    hk.Linear: "p=f32,c=bf16,o=f32",
}
# The policies of Haiku's ImageNet example.
_HAIKU = {hk.nets.ResNet: "p=f32,c=bf16,o=f32", hk.BatchNorm: "p=f32,c=f32,o=bf16"}

MODEL = Model(
    init,
    {
        "float32": loss,
        "torch_like": functools.partial(loss_with_policies, _TORCH),
        "hk.mixed_precision": functools.partial(loss_with_policies, _HAIKU),
        "jmp": with_jmp(loss),
    },
    {
        "full": Config(),
        "small": Config((2, 2, 2, 2), (64, 128, 256, 512), classes=10, pixels=64, batch=16),
        "tiny": Config((1, 1, 1, 1), (8, 8, 8, 8), classes=4, pixels=33, batch=4),
    },
)
