"""Chat templates. They come with the checkpoint, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from shims.checkpoints.errors import library_call

if TYPE_CHECKING:
    import jinja2

Messages: TypeAlias = Sequence[Mapping[str, object]]


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    text: str
    special_tokens: Mapping[str, str]
    """`bos_token` and the like, which the template may spell out."""

    def render(self, messages: Messages) -> str:
        """The conversation, up to where the assistant's next turn begins."""
        with library_call(f"{self.source}: the chat template failed"):
            return self._compiled.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **self.special_tokens
            )

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        """Under the settings and helpers that templates written for transformers rely on."""
        from jinja2 import ext, nodes, parser, sandbox

        class Generation(ext.Extension):
            """`{% generation %}` marks the assistant's words for training, and changes nothing in the text."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: parser.Parser) -> nodes.Node:
                parser.stream.skip()
                return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
        )
        environment.filters["tojson"] = _to_json
        return environment.from_string(self.text, {"raise_exception": _raise, "strftime_now": _now})


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)
