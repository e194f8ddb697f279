"""What every source is read into."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from numerics import Tensor
from shims.checkpoints.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's settings, weights and tokenizer, in Hugging Face's names and row order whatever the source."""

    name: str
    config: Mapping[str, object] = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)
    load_tokenizer: Callable[[], Tokenizer | None] = field(default=lambda: None, repr=False)
    load_end_ids: Callable[[], frozenset[int]] = field(default=frozenset, repr=False)
    load_suppressed_ids: Callable[[], frozenset[int]] = field(default=frozenset, repr=False)
    """Gives the tokens that the checkpoint says must never be generated."""

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Built on first use. `None` when the checkpoint has none."""
        return self.load_tokenizer()

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """Every token that ends a text. Finding them may build the tokenizer."""
        return self.load_end_ids()
