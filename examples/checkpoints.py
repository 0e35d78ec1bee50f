"""Saves and resumes a run with Orbax, which is needed only if a folder is given."""

import json
import pathlib
from typing import Any, Self, TypeVar

import jax

T = TypeVar("T")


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
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        path = pathlib.Path(folder).expanduser().resolve()
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._manager = ocp.CheckpointManager(path, options=options)
        except OSError as error:
            raise CheckpointError(f"Cannot keep checkpoints in {folder!r}: {error}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._manager:
            self._manager.close()  # Waits for a save in progress.

    def save(self, step: int, state: Any) -> None:
        if self._manager:
            args = self._args
            items = {"state": args.StandardSave(state), "run": args.JsonSave(self._describe(state))}
            self._manager.save(step, args=args.Composite(**items))

    def restore(self, fresh: T) -> tuple[int, T]:
        """Returns the latest step and its state, laid out as `fresh`, or else 0 and `fresh`."""
        step = self._manager.latest_step() if self._manager else None
        if step is None:
            return 0, fresh
        args = self._args
        try:
            saved = self._manager.restore(step, args=args.Composite(run=args.JsonRestore())).run
        except (KeyError, OSError, json.JSONDecodeError):
            raise CheckpointError(
                f"Step {step} in {self._folder!r} is not a checkpoint of this program. "
                "Choose another --checkpoint_dir."
            ) from None
        wanted = self._describe(fresh)
        if differences := [key for key in {**wanted, **saved} if wanted.get(key) != saved.get(key)]:
            raise CheckpointError(
                f"The checkpoint in {self._folder!r} differs from this run in {differences[0]}. "
                "Use the text and flags that made it, or another --checkpoint_dir."
            )
        items = args.Composite(state=args.StandardRestore(fresh))
        return step, self._manager.restore(step, args=items).state

    def _describe(self, state: Any) -> dict[str, Any]:
        arrays = {
            jax.tree_util.keystr(path, simple=True, separator="."): f"{x.dtype}{list(x.shape)}"
            for path, x in jax.tree.leaves_with_path(state)
        }
        return {**self._meaning, **arrays}
