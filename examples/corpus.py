"""Reads a text file as people save them, and serves it as batches of character tokens."""

import codecs
import pathlib
import sys
import unicodedata
from pydoc_data import topics

import numpy as np

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class TextError(Exception):
    """The text cannot be trained on. The message is one line."""


def read_text(path: str | None, encoding: str | None = None) -> str:
    """Returns the file's text with Unix line ends, or with no path, Python's own help pages."""
    if path is None:
        return "\n".join(topics.topics.values())
    try:
        data = pathlib.Path(path).expanduser().read_bytes()
    except OSError as error:
        raise TextError(f"Cannot read {path!r}: {error.strerror}. Pass a text file.") from None
    encoding = encoding or _guess_encoding(path, data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise TextError(f"{encoding!r} is not an encoding. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        raise TextError(
            f"{path!r} is not {encoding} text at byte {error.start}. "
            "Save it as UTF-8, or pass --encoding."
        ) from None
    if "\0" in text:
        raise TextError(f"{path!r} holds NUL bytes. Pass a plain text file, or its --encoding.")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise TextError(f"{path!r} is empty. Pass a file with some text in it.")
    return unicodedata.normalize("NFC", text)


def _guess_encoding(path: str, data: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as zeros on one side of each space, digit and Latin letter.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(10 * min(even, odd), len(data) / 100):
        return "utf-16-be" if even > odd else "utf-16-le"
    # Western text from older Windows programs: not UTF-8, and mostly ASCII.
    decoded = data.decode("utf-8", "replace")
    broken = decoded.count("\ufffd") - data.count("\ufffd".encode())
    if 0 < broken < len(data) / 5 and decoded.replace("\ufffd", "").isascii() and not even + odd:
        print(f"{path!r} is not UTF-8: reading it as cp1252 (see --encoding).", file=sys.stderr)
        return "cp1252"
    return "utf-8"


class Corpus:
    """A text as tokens, with the last tenth held out. A row is `context + 1` tokens."""

    def __init__(self, text: str, context: int) -> None:
        needed = 10 * (context + 1)
        if len(text) < needed:
            raise TextError(
                f"The text is too short: it has {len(text)} characters, and a context of {context} "
                f"needs {needed}. Pass a longer file, or a smaller --context."
            )
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        self.alphabet = np.unique(codes)
        tokens = np.searchsorted(self.alphabet, codes).astype(np.int32)
        self.train, self.held_out = np.split(tokens, [len(tokens) * 9 // 10])
        self.context = context

    def batch(self, rows: int, seed: int, step: int) -> np.ndarray:
        """Returns random rows of training text. A resumed run gets the same ones for a step."""
        starts = np.random.default_rng([seed, step]).integers(
            len(self.train) - self.context, size=rows
        )
        return self.train[starts[:, None] + np.arange(self.context + 1)]

    def held_out_batches(self, rows: int) -> np.ndarray:
        """Returns batches that predict each held-out token but the first, padded with -1."""
        batches = -(-(len(self.held_out) - 1) // (rows * self.context))
        padded = np.full(batches * rows * self.context + 1, -1, np.int32)
        padded[: len(self.held_out)] = self.held_out
        starts = np.arange(batches * rows).reshape(batches, rows, 1) * self.context
        return padded[starts + np.arange(self.context + 1)]

    def decode(self, tokens: list[int]) -> str:
        return "".join(map(chr, self.alphabet[tokens]))
