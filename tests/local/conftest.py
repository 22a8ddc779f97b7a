import pytest

from tests.local.manifests import Folder


@pytest.fixture
def folder(tmp_path):
    """Somewhere to write manifests and load them from."""
    return Folder(tmp_path)
