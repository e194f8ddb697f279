from tests.cli.conftest import model, project, shims

__all__ = ["model", "project", "shims"]
