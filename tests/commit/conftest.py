import pytest

import chunkstore as cs
from tests.commit.races import SAMPLES
from tests.support import build


@pytest.fixture
def store():
    build(store := cs.MemoryStorage(), SAMPLES, attrs={"k": 0})
    return store
