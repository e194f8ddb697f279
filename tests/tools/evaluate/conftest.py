import pytest
from tokenizers import Tokenizer, processors

from tests.support.checkpoints import save_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_llama(folder, tokenizer=True, max_position_embeddings=512)


@pytest.fixture(scope="session")
def tiny_with_bos(tmp_path_factory):
    """The same, with a tokenizer that starts each text with BOS."""
    folder = tmp_path_factory.mktemp("bos")
    oracle = save_llama(folder, tokenizer=True, max_position_embeddings=512)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, oracle
