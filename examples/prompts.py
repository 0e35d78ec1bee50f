"""Reads prompts and their answers from JSON Lines, as tokens."""

import json
from typing import Any, NamedTuple

import numpy as np
from corpus import TextError
from pretrained import ModelError

FORMAT = 'Write one object on each line, as in {"prompt": "2 + 2 =", "answer": " 4"}.'


class Example(NamedTuple):
    tokens: np.ndarray  # The prompt, the answer and an end token.
    prompt_length: int
    line: int

    @property
    def size(self) -> int:
        """The room that it takes in a row. The last token is only ever a target."""
        return len(self.tokens) - 1


def end_tokens(config: dict[str, Any]) -> list[int]:
    """Returns the tokens with which a model ends an answer, given its config.json."""
    ends = config.get("eos_token_id")
    if ends is None or ends == []:
        raise ModelError("The model's config.json has no eos_token_id to end answers with. Add it.")
    return ends if isinstance(ends, list) else [ends]


def parse(
    text: str, path: str, tokenizer: Any, ends: list[int], field: str = "answer", hint: str = FORMAT
) -> list[Example]:
    """Returns an example for each line of `text` that is not blank, with `field` as its answer.

    Errors name `path`, and end with `hint` if the line has the wrong form.
    """
    examples = []
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        where = f"Line {number} of {path!r}"
        prompt, answer = _strings(line, where, field, hint)
        # Apart, so that the prompt has the tokens that it will have when there is no answer yet.
        prompt = tokenizer.encode(prompt).ids
        answer = tokenizer.encode(answer, add_special_tokens=False).ids
        if not prompt or not answer:
            name = field if prompt else "prompt"
            raise TextError(f'{where} has an empty "{name}". Fill it in, or remove the line.')
        end = [] if answer[-1] in ends else ends[-1:]  # Llama 3 lists the end of a turn last.
        examples.append(Example(np.int32([*prompt, *answer, *end]), len(prompt), number))
    return examples


def fitting(examples: list[Example], context: int, *, skip_long: bool) -> list[Example]:
    """Returns the examples that fit in a row. The others are an error, or else get a notice."""
    if long := [example for example in examples if example.size > context]:
        lines = ", ".join(str(example.line) for example in long[:5]) + ", ..." * (len(long) > 5)
        problem = (
            f"--context={context} is too short for {len(long):,} of {len(examples):,} examples, "
            f"on line{'s' * (len(long) > 1)} {lines}"
        ).removesuffix(".")
        if not skip_long:
            needed = max(example.size for example in long)
            raise TextError(
                f"{problem}. Pass --context={needed}, or --skip_long to leave them out."
            )
        print(f"{problem}. Leaving them out.")
    return [example for example in examples if example.size <= context]


def _strings(line: str, where: str, field: str, hint: str) -> tuple[str, str]:
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        raise TextError(f"{where} is not JSON at column {error.colno}. {hint}") from None
    if not isinstance(fields, dict):
        raise TextError(f"{where} is not a JSON object. {hint}")
    for name in ("prompt", field):
        if name not in fields:
            raise TextError(f'{where} has no "{name}" among {json.dumps(list(fields))}. {hint}')
        if not isinstance(fields[name], str):
            value = json.dumps(fields[name])
            raise TextError(f'{where} has {value:.40} as its "{name}". Make that a quoted string.')
        try:
            fields[name].encode()
        except UnicodeEncodeError as error:
            half = json.dumps(error.object[error.start])
            raise TextError(f"{where} has {half}, which is half a character. Remove it.") from None
    return fields["prompt"], fields[field]
