"""Chats, as a tokenizer's template writes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..base.text import well_formed
from .records import require_no_other_text

TEMPLATE_FIELDS = ("tools", "documents")


class Rendered(str):
    """A chat as its template writes it, which holds its special tokens already."""


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def _require_only_text(messages: Sequence[Any]) -> None:
    for message in messages:
        parts = message["content"] if isinstance(message.get("content"), list) else []
        kinds = {part.get("type", "text") for part in parts if isinstance(part, Mapping)} - {"text"}
        if kinds:
            raise ValueError(
                f"The chat holds content of the types {sorted(kinds)}, but Text passes only text to the model. "
                "Remove those parts, or pass your processor's tensors without a modality."
            )


def rendered(tokenizer: Any, record: Mapping[str, Any]) -> Rendered:
    """The record's ``messages``. Unless the assistant has the last word, the text ends where its answer begins."""
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("The tokenizer has no chat template. Pass strings, or set tokenizer.chat_template.")
    messages = list(record["messages"])
    _require_only_text(messages)
    lists = {
        name: record[name] for name in TEMPLATE_FIELDS if isinstance(record.get(name), list | np.ndarray)
    }
    fields = {name: list(values) for name, values in lists.items() if len(values)}
    settings = {
        "tokenize": False,
        "add_generation_prompt": messages[-1]["role"] != "assistant",
        **fields,
        **(record.get("chat_template_kwargs") or {}),
    }
    text = tokenizer.apply_chat_template(messages, **settings)

    ignored = [
        f"the {name}"
        for name in fields
        if tokenizer.apply_chat_template(messages, **{**settings, name: None}) == text
    ]
    for place, message in enumerate(messages):
        content = message.get("content")
        # Templates may shorten the assistant's earlier answers on purpose.
        if message["role"] != "assistant" and isinstance(content, str) and content.strip() not in text:
            emptied = [*messages[:place], {**message, "content": ""}, *messages[place + 1 :]]
            if tokenizer.apply_chat_template(emptied, **settings) == text:
                ignored.append(f"the {message['role']} message")
    if ignored:
        raise ValueError(
            f"The tokenizer's chat template leaves out {' and '.join(ignored)}, which the model would never see. "
            "Remove that part of the chat, or write it into a message that the template keeps."
        )
    require_no_other_text(record, ["messages", *fields], text)
    return Rendered(well_formed(text))
