"""Picks an attention's route by its expected cost, and says why."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autoprec._formats.matmul import is_plain
from autoprec._jax import Cudnn
from autoprec._passes.attention import own_kernel, routes
from autoprec._passes.attention.batches import is_covered
from autoprec._passes.attention.cudnn import route as cudnn
from autoprec._passes.attention.kernel import Kernel, size
from autoprec._passes.attention.masks import Masks
from autoprec._passes.attention.roles import Roles
from autoprec._passes.attention.softmax import Softmax
from autoprec._policy.dtypes import F32, FP16, NARROW

# A model of a training step, in bytes moved. Written out, each score costs this many.
_BYTES = 24
_FLOPS_PER_BYTE = 150  # What a GPU's matrix units do in the time that a byte takes.
_TILE = 64  # A kernel rounds both lengths up to at least a multiple of this.
_LAUNCH = 2**22  # What a kernel must save to be worth its launches.
# Blocks move no fewer bytes, so they must spare scores this many times the size of the operands.
_FAR_MORE, _FEWEST_SCORES = 3, 2**18
_HOPPER = Cudnn(cudnn.WIDEST, *[True] * 4)


class Choice(NamedTuple):
    """A route, the dtype of its result, and the reason."""

    route: routes.Route
    dtype: np.dtype
    reason: str


def choose(roles: Roles, softmax: Softmax, matmuls: Sequence[Any], wanted: Any) -> Choice | str:
    """Returns the way to run an attention under a policy's `attention`, or why there is none."""
    kernel_gains, blocks_gain = _kernel_gains(roles), _blocks_gain(roles)
    if wanted == "auto" and not kernel_gains and not blocks_gain:
        return 'it is too small to gain; attention="cudnn" or "blockwise" fuses it anyway'
    first, second = (format for _, format, _ in matmuls)
    result = roles.result.aval.dtype
    if second:  # Only weights that sum to 1 are sure not to overflow float16.
        wide = matmuls[1][0].wide_result or (second.operand_dtype == FP16 and softmax.obstacle)
        result = F32 if wide else second.operand_dtype
    plain = first and first == second and is_plain(first)
    dtype = first.operand_dtype if plain else np.promote_types(result, F32)
    masks = Masks(roles, softmax, [*roles.others, roles.queries])
    blocks = routes.blockwise(roles, softmax, masks, result, pays=blocks_gain or wanted != "auto")
    if wanted == "blockwise":
        return Choice(blocks, result, "blockwise, as the policy asks")
    reason = softmax.obstacle
    kernel: Any = None if reason else Kernel(roles, softmax, masks, dtype, result)
    capped = softmax.capped is not None
    if callable(wanted):
        name = getattr(wanted, "__name__", "the policy's kernel")
        if reason := reason or "it soft-caps its scores" * capped:
            return Choice(blocks, result, f"blockwise, since {name} cannot take it: {reason}")
        return Choice(
            own_kernel.route(kernel, blocks, wanted), result, f"{name}, as the policy asks"
        )
    if not reason and dtype not in NARROW:
        reason = "its matmuls are not both in bf16 or both in fp16"
    if not reason and kernel.width > cudnn.WIDEST:
        reason = f"its heads have over {cudnn.WIDEST} features"
    if not reason and capped and masks.biases:
        reason = "it soft-caps its scores, and adds a bias"
    if not reason and capped and roles.result.aval.mat.varying:
        reason = "it soft-caps its scores inside a shard_map"
    if not reason and capped and wanted == "auto" and blocks_gain and _is_narrow(masks, kernel):
        reason = "it soft-caps its scores, and would then skip none of the keys beyond its window"
    if not reason:
        otherwise = "blockwise" if blocks_gain else "blockwise on a CPU and whole elsewhere"
        where = f" on a GPU that has it, and else {otherwise}" * (wanted == "auto")
        route = cudnn.route(kernel, blocks, insist=wanted == "cudnn")
        return Choice(route, result, f"cuDNN{where}{_what_cudnn_gets(kernel)}")
    if wanted == "cudnn":
        raise routes.refusal(reason)
    if not blocks_gain:
        return (
            f"it is too short to gain from blocks, and cuDNN cannot take it: {reason}; "
            'attention="blockwise" fuses it anyway'
        )
    return Choice(blocks, result, f"blockwise, since cuDNN cannot take it: {reason}")


def _kernel_gains(roles: Roles) -> bool:
    scores, rows, keys = size(roles.axes), size(roles.rows), size(roles.keys)
    width = max(size(side.features) for side in roles.operands)
    tiles = scores / (rows * keys) * (rows + -rows % _TILE) * (keys + -keys % _TILE)
    # The written ops make six matmuls. A kernel makes seven, and sums the queries' gradient wide.
    written = scores * (_BYTES + 12 * width / _FLOPS_PER_BYTE)
    return written >= tiles * 14 * width / _FLOPS_PER_BYTE + 12 * width * scores / keys + _LAUNCH


def _blocks_gain(roles: Roles) -> bool:
    q, k, v = (size(list(side.varying)) for side in roles.operands)
    return size(roles.axes) >= max(_FAR_MORE * (2 * q + k + v), _FEWEST_SCORES)


def _is_narrow(masks: Masks, kernel: Kernel) -> bool:
    return bool((masks.band.end - masks.band.first).mean() < kernel.lengths[1] / 4)


def _what_cudnn_gets(kernel: Kernel) -> str:
    """Returns what `explain` adds of the kernel's arguments, and of batches that go another way."""
    masks = kernel.masks
    reach = cudnn.reach_of(kernel, masks, _HOPPER)
    gets = ["causality"] * (reach.right == 0)
    gets += [] if reach.left is None else [f"a window of {reach.left + 1}"]
    gets += ["a soft cap (Hopper and B200)"] * (kernel.softmax.capped is not None)
    if masks.biases:
        shared = masks.varying(masks.biases).isdisjoint(kernel.roles.batch)
        gets.append("a bias that the batch shares" if shared else "a bias for each example")
    others = ""
    if not is_covered(kernel, masks, reach):
        most = cudnn.most_sequences(kernel, masks, _HOPPER)
        if not masks.varying(masks.hiding).isdisjoint(kernel.heads):
            form, fits = "an array, since it differs between heads", ""
        elif kernel.softmax.capped is not None:
            form, fits = "each query's first key", "padded, or packed and causal"
        elif most == 1:
            form, fits = "lengths", "padded on the right"
        else:
            packed = f", or packed with up to {most} documents a row" * masks.may_pack
            form = "lengths and offsets"
            fits = f"padded on either side{packed} (without Hopper or a B200, on the right only)"
        gets.append(f"the mask as {form}")
        others = f" A batch that is not {fits} sends its mask as an array." * bool(fits)
        mean = {"mean": "their scores do not all round to one number", "zeros": ""}
        if (when := mean.get(kernel.softmax.dead)) is None:
            others += " Queries that see no key run blockwise."
        elif when:
            others += f" Queries that see no key run blockwise if {when}."
    return f". It gets {', '.join(gets)}.{others}".removesuffix(".") if gets else ""
