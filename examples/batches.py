"""Serves a text, or prompts and their answers, as batches for a language model."""

import bisect
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from corpus import TextError, Tokens
from prompts import Example


class Batch(NamedTuple):
    """Integers by row and position. Without the last two, each row is one document."""

    tokens: np.ndarray
    targets: np.ndarray  # The token that comes next, or -1 where there is no loss.
    documents: np.ndarray | None = None  # From 1 in each row, and 0 for padding.
    positions: np.ndarray | None = None


def pack_rows(examples: Sequence[Example], context: int) -> list[list[Example]]:
    """Puts each example, longest first, in the fullest row that has room for all of it."""
    rows, gaps = [], []  # The gaps are (room, row), in order.
    for example in sorted(examples, key=lambda example: -example.size):
        i = bisect.bisect_left(gaps, (example.size, 0))
        if i == len(gaps):
            gaps.append((context, len(rows)))
            rows.append([])
        room, row = gaps.pop(i)
        rows[row].append(example)
        bisect.insort(gaps, (room - example.size, row))
    return rows


def lay_out(rows: Sequence[Sequence[Example]], context: int) -> Batch:
    """Returns each row's examples end to end and then padding, with only answers as targets."""
    tokens, documents, positions = np.zeros((3, len(rows), context), np.int32)
    targets = np.full_like(tokens, -1)
    for i, row in enumerate(rows):
        end = 0
        for number, example in enumerate(row, 1):
            start, end = end, end + example.size
            answer = example.tokens[example.prompt_length :]
            tokens[i, start:end] = example.tokens[:-1]
            targets[i, end - len(answer) : end] = answer
            documents[i, start:end] = number
            positions[i, start:end] = np.arange(example.size)
    return Batch(tokens, targets, documents, positions)


class Examples:
    """Prompts and answers, one to a row or packed.

    The last tenth are held out, or as many as fit in `limit` tokens, but at least one. A sample
    starts from `prompt`, which is the first of those, and stops at one of `ends`.
    """

    def __init__(
        self, examples: list[Example], context: int, limit: int, ends: list[int], *, pack: bool
    ) -> None:
        if len(examples) < 2:
            raise TextError(
                f"It takes 2 examples to train and to hold one out, and there are {len(examples)} "
                "that fit. Pass a longer file, or a larger --context."
            )
        within = (np.cumsum([example.size for example in reversed(examples)]) <= limit).sum()
        split = len(examples) - max(1, min(len(examples) // 10, within))
        self._train, self._held_out = (
            pack_rows(part, context) if pack else [[example] for example in part]
            for part in (examples[:split], examples[split:])
        )
        self._context, self.ends = context, ends
        self.prompt = examples[split].tokens[: examples[split].prompt_length].tolist()
        self.tokens = np.concatenate([example.tokens for example in examples])
        lengths = np.int32([(example.prompt_length, example.size) for example in examples])
        self.checksum = zlib.crc32(lengths, zlib.crc32(self.tokens))
        padding = 1 - lengths[:split, 1].sum() / (len(self._train) * context)
        self.summary = (
            f"{split:,} examples to train on, {len(examples) - split:,} held out. "
            f"An epoch is {len(self._train):,} sequences, which are {padding:.0%} padding."
        )

    def batch(self, rows: int, seed: int, step: int) -> Batch:
        """Returns a step's rows. Each epoch has every row once, in an order of its own."""
        count = len(self._train)
        epoch, start = divmod(step * rows, count)
        epochs = range(epoch, epoch + (start + rows - 1) // count + 1)
        order = np.concatenate(
            [np.random.default_rng([seed, i]).permutation(count) for i in epochs]
        )
        return lay_out([self._train[i] for i in order[start : start + rows]], self._context)

    def held_out_batches(self, rows: int) -> list[Batch]:
        """Returns each held-out example once. Empty rows fill the last batch."""
        filled = self._held_out + [[]] * (-len(self._held_out) % rows)
        return [lay_out(filled[i : i + rows], self._context) for i in range(0, len(filled), rows)]


class Text:
    """A text, served as `Examples` are. Every token is a target, and no token ends a sample."""

    ends = ()

    def __init__(self, tokens: np.ndarray, context: int, limit: int) -> None:
        self._corpus = Tokens(tokens, context, limit + 1)
        train, held_out = self._corpus.train, self._corpus.held_out
        self.prompt, self.tokens, self.checksum = held_out[:16].tolist(), tokens, zlib.crc32(tokens)
        self.summary = f"{len(train):,} tokens to train on, {len(held_out) - 1:,} held out."

    def batch(self, rows: int, seed: int, step: int) -> Batch:
        return _shifted(self._corpus.batch(rows, seed, step))

    def held_out_batches(self, rows: int) -> list[Batch]:
        return [_shifted(batch) for batch in self._corpus.held_out_batches(rows)]


def _shifted(rows: np.ndarray) -> Batch:
    """Padding, which is -1, comes only at the end here, so no real token can see it."""
    return Batch(np.maximum(rows[:, :-1], 0), rows[:, 1:])
