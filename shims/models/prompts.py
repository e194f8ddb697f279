"""From what a caller says to the tokens that a model is fed."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeGuard

from numerics import ShimsError
from shims.checkpoints import Tokenizer
from shims.checkpoints.chat import Messages

Prompt: TypeAlias = str | Messages


def is_batch(prompt: Prompt | Sequence[Prompt]) -> TypeGuard[Sequence[Prompt]]:
    """A list of texts and conversations is several prompts, whereas a list of messages is one."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], str | list | tuple)


def is_chat(tokenizer: Tokenizer, prompt: Prompt, chat: bool | None, system: str | None) -> bool:
    if chat is not None:
        return chat
    return tokenizer.has_chat_template or system is not None or not isinstance(prompt, str)


def prompt_ids(tokenizer: Tokenizer, prompt: Prompt, chat: bool, system: str | None, context: int) -> list[int]:
    """With `chat`, a text is the user's turn in a conversation. Without, it is the start of a text to go on with."""
    if not chat:
        if system is not None or not isinstance(prompt, str):
            raise ShimsError("a raw prompt is plain text: it takes no system message and no list of messages")
        if ids := tokenizer.encode(prompt, context=context):
            return ids
        raise ShimsError("the prompt is empty")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or not all(map(_is_message, messages)):
        raise ShimsError('a prompt is text or a list of {"role": ..., "content": ...}; generate_ids() takes ids')
    opening = [] if system is None else [{"role": "system", "content": system}]
    return tokenizer.chat([*opening, *messages], context=context)


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and "role" in message and "content" in message
