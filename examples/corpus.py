"""Reads a text file as people save them, and serves it as batches of tokens."""

import pathlib
import sys
import unicodedata
from pydoc_data import topics

import charset_normalizer
import numpy as np

# With more to choose from, detection takes Western text for other alphabets.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


class TextError(Exception):
    """The text cannot be trained on. The message is one line."""


def read_text(path: str | None, encoding: str | None = None) -> str:
    """Returns the file's text with Unix line ends, or with no path, Python's own help pages."""
    if path is None:
        return "\n".join(topics.topics.values())
    file, detect = pathlib.Path(path).expanduser(), charset_normalizer.from_path
    try:
        found = (
            file.read_text(encoding) if encoding else detect(file, cp_isolation=ENCODINGS).best()
        )
    except (OSError, LookupError, UnicodeError) as error:
        raise TextError(f"Cannot read {path!r}: {error}. Check its name and --encoding.") from None
    if found is None:
        raise TextError(f"Cannot tell the encoding of {path!r}. Pass --encoding, such as cp1252.")
    text = str(found).replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise TextError(f"{path!r} is empty. Pass a file with some text in it.")
    return unicodedata.normalize("NFC", text)


class Tokens:
    """A text's tokens, with the last tenth held out, or at most `limit`.

    A row is `context + 1` tokens.
    """

    unit = "tokens"

    def __init__(self, tokens: np.ndarray, context: int, limit: int = sys.maxsize) -> None:
        needed = 10 * (context + 1)
        if len(tokens) < needed:
            raise TextError(
                f"The text is too short: it has {len(tokens)} {self.unit}, and a context of "
                f"{context} needs {needed}. Pass a longer file, or a smaller --context."
            )
        split = max(len(tokens) * 9 // 10, len(tokens) - limit)
        self.train, self.held_out, self.context = tokens[:split], tokens[split:], context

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


class Corpus(Tokens):
    """A text in which each character is a token."""

    unit = "characters"

    def __init__(self, text: str, context: int) -> None:
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        self.alphabet = np.unique(codes)
        super().__init__(np.searchsorted(self.alphabet, codes).astype(np.int32), context)

    def decode(self, tokens: list[int]) -> str:
        return "".join(map(chr, self.alphabet[tokens]))
