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


def test_chat_templates(transformers_4_28):
    import torch_loaders as tl

    rows = tl.from_iterable([{"messages": [{"role": "user", "content": "Hi"}]}])
    with pytest.raises(ImportError, match=r"tokenize_chat\S* needs transformers 4\.52 or later"):
        list(rows.tokenize_chat("openai-community/gpt2", chat_template="{{ messages[0].content }}"))


def test_a_stream_as_a_dataset(monkeypatch):
    import torch_loaders as tl

    pytest.importorskip("datasets")
    monkeypatch.setattr("datasets.__version__", "2.19.0")
    rows = tl.from_iterable([{"text": "Hi"}])
    assert rows.to_huggingface()[0] == {"text": "Hi"}
    with pytest.raises(ImportError, match=r"of a stream needs datasets 5\.0 or later"):
        rows.filter(bool).to_huggingface()
