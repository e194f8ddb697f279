import pytest

from benchmarks.make_gguf import convert, make_gguf
from shims.checkpoints import open_checkpoint
from tests.support.checkpoints import save_llama


@pytest.mark.parametrize(("tied", "head"), [(True, "model.embed_tokens.weight"), (False, "lm_head.weight")])
def test_q4_0_leaves_the_head_in_q8_0(tmp_path, tied, head):
    save_llama(tmp_path, tie_word_embeddings=tied)
    tensors = open_checkpoint(make_gguf(tmp_path, "q4_0", tmp_path / "out" / "model.gguf")).tensors
    for name, tensor in tensors.items():
        assert tensor.format == ("q8_0" if name == head else "f32" if "norm" in name else "q4_0")


def test_an_interrupted_conversion_leaves_nothing(tmp_path):
    def interrupt(name, values):
        raise KeyboardInterrupt

    save_llama(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        convert(tmp_path, tmp_path / "out" / "model.gguf", interrupt)
    assert not list((tmp_path / "out").iterdir())
