"""Saves and resumes a run with Orbax, which is needed only if a folder is given."""

import contextlib
import logging
import pathlib
import zlib
from collections.abc import Iterator
from typing import Any, Self, TypeVar

import jax

T = TypeVar("T")

CHECKSUMS = "checksums.txt"  # Orbax would read an array with a flipped bit, and say nothing.


class CheckpointError(Exception):
    """The folder cannot be used. The message is one line."""


class Checkpoints:
    """The two latest checkpoints in `folder`. With no folder, nothing is saved or restored.

    `meaning` holds what the arrays mean but their shapes don't show, such as the alphabet. A
    checkpoint is only resumed if both agree.
    """

    def __init__(self, folder: str | None, meaning: dict[str, Any]) -> None:
        self._folder, self._meaning, self._manager = folder, meaning, None
        if folder is None:
            return
        try:
            import orbax.checkpoint as ocp
        except ImportError:
            raise CheckpointError("Checkpoints need Orbax: pip install orbax-checkpoint") from None
        self._args = ocp.args
        options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
        self._path = pathlib.Path(folder).expanduser().resolve()
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with _quiet():
                self._manager = ocp.CheckpointManager(self._path, options=options)
        except OSError as error:
            raise CheckpointError(f"Cannot keep checkpoints in {folder!r}: {error}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._manager:
            self._manager.close()

    def save(self, step: int, state: Any) -> None:
        if self._manager:
            args = self._args
            items = {"state": args.StandardSave(state), "run": args.JsonSave(self._describe(state))}
            self._manager.save(step, args=args.Composite(**items))
            folder = self._path / str(step)
            (folder / CHECKSUMS).write_bytes(_checksums(folder))

    def restore(self, fresh: T) -> tuple[int, T]:
        """Returns the latest step and its state, laid out as `fresh`, or else 0 and `fresh`."""
        steps = sorted(self._manager.all_steps(), reverse=True) if self._manager else []
        if not steps:
            return 0, fresh
        if (state := self._read(steps[0], fresh)) is not None:
            return steps[0], state
        intact = next((step for step in steps[1:] if self._read(step, fresh) is not None), None)
        raise CheckpointError(
            f"Step {steps[0]} in {self._folder!r} is damaged, or not a checkpoint of this program. "
            + (
                "No intact one is left, so choose another --checkpoint_dir."
                if intact is None
                else f"The newest intact one is step {intact}: move the later ones out to resume."
            )
        )

    def _read(self, step: int, fresh: T) -> T | None:
        """Returns the state at `step`, or None if it is damaged."""
        args, wanted, folder = self._args, self._describe(fresh), self._path / str(step)
        try:
            if (folder / CHECKSUMS).exists() and (folder / CHECKSUMS).read_bytes() != _checksums(
                folder
            ):
                return None
            with _quiet():
                saved = self._manager.restore(step, args=args.Composite(run=args.JsonRestore())).run
                differences = [k for k in {**wanted, **saved} if wanted.get(k) != saved.get(k)]
                if not differences:
                    items = args.Composite(state=args.StandardRestore(fresh))
                    return self._manager.restore(step, args=items).state
        except Exception:  # Orbax raises many kinds, depending on which file is hurt.
            return None
        raise CheckpointError(
            f"The checkpoint in {self._folder!r} differs from this run in {differences[0]}. "
            "Use the text and flags that made it, or another --checkpoint_dir."
        )

    def _describe(self, state: Any) -> dict[str, Any]:
        arrays = {
            jax.tree_util.keystr(path, simple=True, separator="."): f"{x.dtype}{list(x.shape)}"
            for path, x in jax.tree.leaves_with_path(state)
        }
        return {**self._meaning, **arrays}


def _checksums(folder: pathlib.Path) -> bytes:
    """Lists the files of a checkpoint's items, without those that a file browser leaves there."""
    files = sorted(path for path in folder.glob("*/**/[!.]*") if path.is_file())
    lines = (f"{zlib.crc32(f.read_bytes())} {f.relative_to(folder).as_posix()}\n" for f in files)
    return "".join(lines).encode()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keeps Orbax from logging at length what we report in one line."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
