import pytest

from tests.jobs.work import prepare


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("inputs"))
