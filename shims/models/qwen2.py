"""Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values, whose later layers may have a window."""

from shims.models.mistral import MistralConfig


class Qwen2Config(MistralConfig):
    attention_bias: bool = True
    use_sliding_window: bool = False
    max_window_layers: int = 28
    """The number of layers, from the first, that have no window."""

    @property
    def output_bias(self) -> bool:
        return False

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.use_sliding_window else None
