import os
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parents[3] / "fixtures"
