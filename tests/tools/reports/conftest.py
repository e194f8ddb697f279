import pytest

from shims import load
from shims.cli import main
from tests.support.checkpoints import save_llama


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    save_llama(path, max_position_embeddings=4096)
    return path


@pytest.fixture(scope="session")
def llama(folder):
    return load(folder)


@pytest.fixture
def shims(capsys):
    """Runs a command line, and gives its status and all that it printed. `@name` is from the sketches."""

    def command(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(word).replace("@", "tests.support.sketches:") for word in words])
        out, err = capsys.readouterr()
        return exit.value.code, out or err

    return command
