"""Mistral: a Llama whose layers see only a window of the latest tokens."""

from typing import Literal, Self

from pydantic import model_validator

from shims.models.config import Size
from shims.models.llama import LlamaConfig


class MistralConfig(LlamaConfig):
    sliding_window: Size | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def slides_by_default(self, layer: int) -> bool:
        return True

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else self.slides_by_default(layer)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None

    @model_validator(mode="after")
    def _a_type_for_each_layer(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
        return self
