"""Reads a JSONL file of chats, and turns them into tokens with labels on the answers only."""

import json
import sys
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

IGNORED = -100
ROLES = ("system", "developer", "user", "assistant", "tool")


class Chat(NamedTuple):
    place: str  # its file and line, for messages
    messages: list[dict]
    answers: list[int]  # the positions of the messages to learn
    tools: list | None


def read_chats(path: Path) -> list[Chat]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Give --data the path of a JSONL file.")
    chats = []
    for number, line in enumerate(lines, start=1):
        place = f"{path}, line {number}"
        try:
            if text := line.decode("utf-8-sig").strip():
                chats.append(_parse(place, json.loads(text)))
        except UnicodeDecodeError:
            sys.exit(f"{place}: this is not UTF-8. Save the file as UTF-8.")
        except json.JSONDecodeError as error:
            sys.exit(
                f"{place}: this is not JSON ({error.msg}, column {error.colno}). "
                "Each line must hold one whole JSON object."
            )
        except ValueError as error:
            sys.exit(f"{place}: {error}")
    return chats


def _parse(place: str, row) -> Chat:
    keys = row.keys() & {"messages", "prompt", "completion"} if isinstance(row, dict) else None
    if keys in ({"messages"}, {"messages", "prompt"}):  # Some data sets repeat the question as "prompt".
        context, rest = [], _messages(row, "messages")
    elif keys == {"prompt", "completion"}:
        context, rest = _messages(row, "prompt", "user"), _messages(row, "completion", "assistant")
    else:
        found = f"the keys {list(row)}" if isinstance(row, dict) else f"a {type(row).__name__}"
        raise ValueError(f'expected an object with either "messages", or "prompt" and "completion": {found}.')
    answers = [
        position
        for position, message in enumerate(rest, start=len(context))
        if position > 0 and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not answers:
        raise ValueError('no "assistant" message follows a question, so there is nothing to learn.')
    return Chat(place, context + rest, answers, row.get("tools"))


def _messages(row: dict, key: str, role_of_text: str | None = None) -> list[dict]:
    messages = row[key]
    if role_of_text and isinstance(messages, str):
        messages = [{"role": role_of_text, "content": messages}]
    if not isinstance(messages, list) or not messages:
        wanted = "a string or a list of messages" if role_of_text else "a list of messages"
        raise ValueError(f'"{key}" must be {wanted}, not {json.dumps(messages)[:40]}.')
    for number, message in enumerate(messages, start=1):
        role = message.get("role") if isinstance(message, dict) else None
        if role not in ROLES:
            raise ValueError(
                f'message {number} of "{key}" needs a "role" from {", ".join(ROLES)}, not {json.dumps(role)}.'
            )
        content = message.get("content")
        if message.get("tool_calls") and content is None:
            continue
        if not isinstance(content, str) or (role == "assistant" and not _says_anything(message)):
            raise ValueError(f'message {number} of "{key}" needs text as its "content".')
    return messages


def _says_anything(message: dict) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


def tokens_of(tokenizer, chat: Chat, count: int, *, open_answer: bool) -> list[int]:
    """The chat's first `count` messages in the model's template, then perhaps the start of an answer."""
    try:
        return tokenizer.apply_chat_template(
            chat.messages[:count], tools=chat.tools, add_generation_prompt=open_answer, return_dict=False
        )
    except Exception as error:  # A template is a program, and may raise anything.
        sys.exit(f"{chat.place}: the model's chat template or tokenizer refuses this chat: {error}")


def _shared_length(first: list[int], second: list[int]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def _start_of_answer(tokenizer, chat: Chat, position: int, tokens: list[int]) -> int:
    question = tokens_of(tokenizer, chat, position, open_answer=True)
    if tokens[: len(question)] == question:
        return len(question)
    # Some templates write a question differently once it is answered: Mistral's drops the system message.
    # The answer then starts where other answers would differ. Of two, one starts with another token.
    others = (
        chat._replace(messages=[*chat.messages[:position], {"role": "assistant", "content": text}])
        for text in ("a", "?")
    )
    return min(
        _shared_length(tokens, tokens_of(tokenizer, other, position + 1, open_answer=False))
        for other in others
    )


def _samples_of(tokenizer, chat: Chat) -> list[dict]:
    """One sample, unless the template rewrites earlier turns, as those that drop old reasoning do."""
    samples = []
    for position in chat.answers:
        tokens = tokens_of(tokenizer, chat, position + 1, open_answer=False)
        start = _start_of_answer(tokenizer, chat, position, tokens)
        labels = [IGNORED] * start + tokens[start:]
        if samples and tokens[: len(samples[-1]["labels"])] == samples[-1]["input_ids"]:
            earlier = samples.pop()["labels"]
            labels[: len(earlier)] = earlier
        samples.append({"input_ids": tokens, "labels": labels})
    return samples


def tokenize(tokenizer, chats: list[Chat], length: int) -> list[dict]:
    """Samples of at most `length` tokens."""
    kept, cut = [], []
    for chat in chats:
        samples = _samples_of(tokenizer, chat)
        if any(len(sample["labels"]) > length for sample in samples):
            cut.append(chat.place)
        samples = [{key: values[:length] for key, values in sample.items()} for sample in samples]
        kept += [sample for sample in samples if set(sample["labels"]) != {IGNORED}]
    if not kept:
        sys.exit(f"{chats[0].place}: no answer starts within {length} tokens. Raise --length.")
    if cut:
        print(
            f"{len(cut)} of {len(chats)} chats are cut to --length {length}, such as {cut[0]}. "
            "Answers past that point are not learned.",
            file=sys.stderr,
        )
    return kept
