"""Reading a text example in any of its forms: a string, a pair, a list of words, a chat, a record or token ids."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..base.text import well_formed
from ..data.columns import is_array, with_arrays

Texts = tuple[str, ...]  # One text, or a pair.

# The usual names of two texts, in the order that models take them.
PAIRS = (
    ("text", "text_pair"),
    ("text", "text_target"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "context"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
)
TEXT_NAME = re.compile(
    r"text|sentence|question|answer|query|passage|document|premise|hypothesis|title|body|content|prompt|response"
    r"|completion|instruction|system|summary|choice|option|claim|evidence|input|output"
)
ABOUT_NAME = re.compile(
    r"(^|[\W_])(labels?|class|category|topic|genre|sentiment|tags?|id|idx|name|author|user|e?mail|phone|address"
    r"|city|country|date|time|timestamp|at|url|path|file|filename|lang|language|split|type)($|[\W_])"
)
# Two words, or two characters of a script that writes no spaces.
PROSE = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{2}")


class Chat(str):
    """A chat as its template writes it, which holds its special tokens already."""


def read_example(example: Any, tokenizer: Any, split_into_words: bool) -> Texts | Mapping[str, Any]:
    """The example's texts or, if it is tokenised already, its record with ``input_ids``."""
    if _is_message(example):
        raise TypeError(
            "An example is a whole chat, not one message. Pass a list of chats, as in [messages]."
        )
    if isinstance(example, list | tuple) and example and all(map(_is_message, example)):
        example = {"messages": example}
    if isinstance(example, Mapping):
        if "input_ids" in example:
            return example
        if "messages" in example:
            return (_render_chat(tokenizer, example),)
        texts = texts_of(example)
        if all(isinstance(text, str) for text in texts):
            return tuple(map(well_formed, texts))
        return read_example(texts[0] if len(texts) == 1 else texts, tokenizer, split_into_words)
    if isinstance(example, str):
        return (well_formed(example),)
    if isinstance(example, tuple | list) and all(isinstance(part, str) for part in example):
        if split_into_words:
            return (well_formed(" ".join(example)),)
        if len(example) in (1, 2):
            return tuple(map(well_formed, example))
    elif isinstance(example, tuple) and len(example) <= 3 and all(map(is_array, with_arrays(example))):
        return dict(zip(("input_ids", "attention_mask", "token_type_ids"), example, strict=False))
    elif is_array(example) or (isinstance(example, list) and all(isinstance(x, int) for x in example)):
        return {"input_ids": example}
    raise TypeError(
        f"Text takes a string or a pair of strings, not {example!r:.60}. Drop missing values; for lists of "
        "words, use Text(tokenizer, split_into_words=True)."
    )


def _strings(value: Any) -> list[str]:
    parts = value if isinstance(value, list | tuple) else [value]
    return [part for part in parts if isinstance(part, str) and part.strip()]


def _require_no_other_text(record: Mapping[Any, Any], read_keys: Collection[Any], read_text: str) -> None:
    """Refuse a record with a further text. Identifiers, labels and the like only describe the example."""
    lost = []
    for key, value in record.items():
        name = str(key).lower()
        if key in read_keys or ABOUT_NAME.search(name):
            continue
        unread = [text for text in _strings(value) if text.strip() not in read_text]
        if unread and (TEXT_NAME.search(name) or any(map(PROSE.search, unread))):
            lost.append(key)
    if lost:
        raise ValueError(
            f"The columns {lost} hold text that would not reach the model beside {list(read_keys)}. Pass only the "
            "columns that the model reads: name a pair 'text' and 'text_pair', or join the texts into one."
        )


def texts_of(record: Mapping[Any, Any]) -> tuple[Any, ...]:
    """The record's one text, or its pair of texts."""
    keys = {str(key).lower(): key for key in record}
    if "text_pair" in keys and not isinstance(record[keys["text_pair"]], str | list | tuple):
        del keys["text_pair"]
    for names in (*PAIRS, ("text",), ("sentence",)):
        if set(names) <= set(keys):
            chosen = [keys[name] for name in names]
            break
    else:
        chosen = [key for key, value in record.items() if isinstance(value, str)]
        if len(chosen) != 1:
            raise ValueError(
                f"It is not clear which of the columns {list(record)} holds the text. Pass that column alone, or "
                "name it 'text', and the second text of a pair 'text_pair'."
            )
    texts = tuple(record[key] for key in chosen)
    _require_no_other_text(record, chosen, " ".join(part for text in texts for part in _strings(text)))
    return texts


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def last_question(example: Any) -> str | None:
    """The user's last message, if the example is a chat and that message is plain text."""
    messages = example.get("messages", ()) if isinstance(example, Mapping) else example
    asked = [
        message.get("content")
        for message in (messages if isinstance(messages, list | tuple) else ())
        if _is_message(message) and message["role"] == "user"
    ]
    return asked[-1] if asked and isinstance(asked[-1], str) else None


def _render_chat(tokenizer: Any, record: Mapping[str, Any]) -> Chat:
    """The record's ``messages``. Unless the assistant has the last word, the text ends where its answer begins."""
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("The tokenizer has no chat template. Pass strings, or set tokenizer.chat_template.")
    messages = list(record["messages"])
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    kinds = {part.get("type", "text") for parts in contents for part in parts if isinstance(part, Mapping)}
    if kinds - {"text"}:
        raise ValueError(
            f"The chat holds content of the types {sorted(kinds - {'text'})}, but Text passes only text to the "
            "model. Remove those parts, or pass your processor's tensors without a modality."
        )
    fields = {
        name: list(record[name])
        for name in ("tools", "documents")
        if isinstance(record.get(name), list | np.ndarray) and len(record[name])
    }
    settings = {"tokenize": False, "add_generation_prompt": messages[-1]["role"] != "assistant", **fields}
    settings |= record.get("chat_template_kwargs") or {}
    text = tokenizer.apply_chat_template(messages, **settings)

    def is_unchanged(other_messages: list[Any], **changes: Any) -> bool:
        return bool(tokenizer.apply_chat_template(other_messages, **settings | changes) == text)

    ignored = [f"the {name}" for name in fields if is_unchanged(messages, **{name: None})]
    for place, message in enumerate(messages):
        content = message.get("content")
        # Templates may shorten the assistant's earlier answers on purpose.
        is_missing = (
            message["role"] != "assistant" and isinstance(content, str) and content.strip() not in text
        )
        if is_missing and is_unchanged(
            [*messages[:place], {**message, "content": ""}, *messages[place + 1 :]]
        ):
            ignored.append(f"the {message['role']} message")
    if ignored:
        raise ValueError(
            f"The tokenizer's chat template leaves out {' and '.join(ignored)}, which the model would never see. "
            "Remove that part of the chat, or write it into a message that the template keeps."
        )
    _require_no_other_text(record, ["messages", *fields], text)
    return Chat(well_formed(text))
