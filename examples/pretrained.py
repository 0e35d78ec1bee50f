"""Reads a published model's files, from a folder or from the Hugging Face hub."""

import json
import pathlib
from typing import Any

import huggingface_hub
import safetensors.numpy
import tokenizers

FILES = ("config.json", "model*.safetensors", "tokenizer.json")


class ModelError(ValueError):
    """The model cannot be used. The message is one line."""


def read(model: str) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """Returns a model's config, its weights by name as NumPy arrays, and its tokenizer."""
    folder = pathlib.Path(model).expanduser()
    folder = folder if folder.is_dir() else _download(model)
    if missing := [name for name in FILES if not any(folder.glob(name))]:
        raise ModelError(f"{model} has no {missing[0]}. A checkpoint needs {', '.join(FILES)}.")
    weights = {}
    try:
        config = dict(json.loads((path := folder / "config.json").read_bytes()))
        fields = json.loads((path := folder / "tokenizer.json").read_bytes())
        # A tokenizer may have been saved with a length to which it cuts or pads every text.
        fields |= {"truncation": None, "padding": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(fields))
        for path in sorted(folder.glob(FILES[1])):
            weights |= safetensors.numpy.load_file(path)
    except Exception as error:  # That is the type that tokenizers raises.
        raise ModelError(f"Cannot read {path}: {_cause(error)}. Download it again.") from None
    return config, weights, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _download(model: str) -> pathlib.Path:
    try:
        return pathlib.Path(huggingface_hub.snapshot_download(model, allow_patterns=list(FILES)))
    except (OSError, ValueError) as error:
        message = f"{model} is not a folder, and downloading it failed: {_cause(error)}"
        raise ModelError(message) from error


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
