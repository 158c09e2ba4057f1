import json
import os
from pathlib import Path

import pytest

import tightfit

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parents[3] / "fixtures"


@pytest.fixture
def rows(fixtures):
    """Tokenized chats, with labels for the answers alone."""

    def row(ids, targets):
        labels = [token if is_target else -100 for token, is_target in zip(ids, targets, strict=True)]
        return {"input_ids": ids, "labels": labels}

    return [row(each["ids"], each["targets"]) for each in json.loads((fixtures / "chats-tokens.json").read_text())]


@pytest.fixture
def gpu():
    """The best adapter. CI sets the variable, so that it cannot skip the tests that need one."""
    devices = tightfit.devices()["devices"]
    if not devices:
        assert "TIGHTFIT_REQUIRE_GPU" not in os.environ
        pytest.skip("this machine has no GPU adapter")
    return devices[0]
