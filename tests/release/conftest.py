import zipfile
from importlib import import_module

import pytest

import shims
from tests.release import project

collect_ignore = ["data"]


@pytest.fixture(params=project.RELEASES, ids=lambda release: release.name)
def release(request):
    """The folder of all that was recorded from one release."""
    return request.param


@pytest.fixture
def folder(release, tmp_path):
    """A user's current folder, with the packages that the release wrote in it."""
    with project.entered(tmp_path, release / "packages"):
        yield tmp_path


@pytest.fixture
def cases(release, folder):
    """The release's saved conformance cases, with the custom ops that they name defined."""
    import_module("released_ops")
    shims.load_ops(release / "ops/structured.yaml")
    with zipfile.ZipFile(release / "cases.zip") as archive:
        archive.extractall(folder / "cases")
    return sorted((folder / "cases").iterdir())
