"""One sequence on one chip: feed it tokens, or let it generate."""

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from time import perf_counter
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from numerics.dtypes import Array
from numerics.errors import ShimsError
from registry.meaning import RunError
from registry.types import Dim, most
from shims.checkpoints.chat import Messages
from shims.models.arguments import token_array, whole
from shims.models.prompts import prompt_ids
from shims.models.sampling import Sampler
from shims.models.statistics import Statistics
from shims.planner.chip import as_names
from shims.planner.plan import Plan, plan
from shims.protocol import Shim

if TYPE_CHECKING:
    from shims.models.model import Model


class Decoder:
    """A narrow plan for single tokens and a wide one for prompts, which share the weights and the cache.

    Cache slots from `position` on are never read. So a feed that fails needs no undoing, and a reset no clearing.
    """

    def __init__(self, model: "Model", shim: Shim, context: int, held: Iterable[str] = ()) -> None:
        self.model, self.context = model, context
        self.statistics = Statistics()
        """Of the latest generation, kept up to date while it runs."""
        self._shim, self._held, self._chunks = shim, as_names(held), model.chunks(context)
        self._narrow = plan(model.graph(1, context), shim, held=self._held)
        self.plans: Mapping[str, Plan] = MappingProxyType(
            {name: self._narrow if rows == 1 else self._sharing(rows) for name, rows in self._chunks.items()}
        )
        """`narrow` and `wide`. A context of 1 needs no wide plan."""
        self._lock = threading.RLock()
        self._loaded = False
        self._position = 0
        self._writer: object = None
        """The generation whose tokens are in the cache."""

    @property
    def position(self) -> int:
        """How many tokens have been fed."""
        return self._position

    def load(self) -> None:
        """Pack the weights and compile both plans now, instead of in the first feed."""
        if not self._loaded:
            for each in self.plans.values():
                each.load()
            self._loaded = True

    def reset(self) -> None:
        """Forget the tokens fed so far."""
        with self._lock:
            self._position, self._writer = 0, None

    def feed(self, token_ids: ArrayLike, all_logits: bool = False) -> Array:
        """Append tokens, and give the logits after the last, `(vocab,)`, or after each, `(n, vocab)`."""
        tokens = token_array(token_ids, self.model.config.vocab_size)
        with self._lock:
            self._require_room(self._position, len(tokens))
            self._writer = None
            return self._feed(tokens, all_logits)

    def generate(
        self,
        prompt: str | Messages,
        max_tokens: int | None = None,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        chat: bool | None = None,
        system: str | None = None,
    ) -> Iterator[str]:
        """Start afresh, and give the answer as it comes, until an end token, `max_tokens` or a full context.

        The prompt goes through the chat template if there is one, unless `chat` is false.
        """
        if (tokenizer := self.model.tokenizer) is None:
            raise ShimsError(f"{self.model.name} has no tokenizer, so it takes only token ids: see generate_ids()")
        if chat is None:
            chat = tokenizer.has_chat_template or system is not None or not isinstance(prompt, str)
        ids = prompt_ids(tokenizer, prompt, chat, system)
        answer = self.generate_ids(ids, max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        return tokenizer.stream(answer, after=() if chat else ids)

    def generate_ids(
        self,
        token_ids: ArrayLike,
        max_tokens: int | None = None,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        seed: int | None = None,
        end_ids: Collection[int] | None = None,
    ) -> Iterator[int]:
        """As `generate`, in token ids. One of `end_ids`, by default the model's, ends it and is not given."""
        prompt = token_array(token_ids, self.model.config.vocab_size)
        self._require_room(0, len(prompt))
        limit = None if max_tokens is None else whole("max_tokens", max_tokens, least=0)
        sample = Sampler(temperature, top_k, top_p, seed)
        return self._generate(prompt.tolist(), limit, sample, self.model.end_ids if end_ids is None else end_ids)

    def _generate(self, tokens: list[int], limit: int | None, sample: Sampler, ends: Collection[int]) -> Iterator[int]:
        self.statistics = counted = Statistics(prompt_tokens=len(tokens))
        asked = perf_counter()
        self.load()
        memory = self._narrow.memory
        while counted.generated_tokens != limit and len(tokens) <= self.context:
            began = perf_counter()
            token = sample(self._logits_after(tokens))
            now = perf_counter()
            if counted.generated_tokens:
                counted.decode_steps += 1
                counted.decode_seconds += now - began
                counted.decode_bytes += memory.weights_read + memory.state * len(tokens) // self.context
            else:
                counted.prompt_seconds, counted.first_token_seconds = now - began, now - asked
            if token in ends:
                counted.ended_by = "end token"
                return
            tokens.append(token)
            counted.generated_tokens += 1
            yield token
        counted.ended_by = "max_tokens" if counted.generated_tokens == limit else "context"

    def _logits_after(self, tokens: list[int]) -> Array:
        """No lock is held between a generation's tokens. If the cache was used meanwhile, all are fed again."""
        with self._lock:
            if self._writer is not tokens:
                self._position, self._writer = 0, tokens
            return self._feed(np.array(tokens[self._position :], np.int32))

    def _feed(self, tokens: Array, all_logits: bool = False) -> Array:
        self.load()
        widest = max(map(most, self._chunks.values()))
        places = np.arange(self._position, self._position + len(tokens), dtype=np.int32)
        pieces = []
        for start in range(0, len(tokens), widest):
            chunk, at = tokens[start : start + widest], places[start : start + widest]
            runner = self._narrow if len(chunk) == 1 else self._every_row if all_logits else self.plans["wide"]
            pieces.append(runner.run({"tokens": chunk, "positions": at, "slots": at})["logits"])
        logits: Array = np.concatenate(pieces) if all_logits else pieces[-1][0]
        self._position += len(tokens)
        return logits

    def _require_room(self, used: int, count: int) -> None:
        if used + count > self.context:
            maximum = self.model.config.max_position_embeddings
            more = f" The model allows a context of up to {maximum}." if maximum > self.context else ""
            raise RunError(f"the context is full: {used} + {count} tokens do not fit in {self.context}.{more}")

    @cached_property
    def _every_row(self) -> Plan:
        return self._sharing(self._chunks["wide"], all_logits=True)

    def _sharing(self, rows: Dim, all_logits: bool = False) -> Plan:
        return plan(self.model.graph(rows, self.context, all_logits), self._shim, held=self._held, share=self._narrow)
