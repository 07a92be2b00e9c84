"""Beside an old library, a feature that needs a newer one says so."""

import importlib.util

import pytest


@pytest.fixture
def transformers_4_28(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("transformers.__version__", "4.28.1")


def test_the_trainer(transformers_4_28):
    spec = importlib.util.find_spec("torch_loaders.huggingface")
    with pytest.raises(ImportError, match=r"needs transformers 5\.27 or later, and 4\.28\.1 is installed"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
