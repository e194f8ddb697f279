"""Chat templates. They come with the checkpoint, so they run in a sandbox."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from shims.checkpoints.errors import library_call

Messages: TypeAlias = Sequence[Mapping[str, object]]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    text: str
    special_tokens: Mapping[str, str]
    """`bos_token` and the like, which the template may spell out."""

    def render(self, messages: Messages) -> str:
        """The conversation, up to where the assistant's next turn begins."""
        from shims.checkpoints.sandbox import render  # Jinja is slow to import

        given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        with library_call(f"{self.source}: the chat template failed"):
            return render(self.text, {**given, **self.special_tokens})
