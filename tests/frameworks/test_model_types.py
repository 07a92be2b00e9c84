"""The list of models that ignore boundaries, against tiny models. TORCH_LOADERS_ALL_MODELS=1 tries every type."""

import os

import pytest

from torch_loaders.frameworks.model_types import IGNORING_BOUNDARIES, ignores_boundaries

IGNORING = "mamba mamba2 bloom mpt modernbert qwen3_5_text qwen3_next lfm2 jamba distilbert deberta-v2 bart"
RESPECTING = "llama gpt2 gpt_neox mistral mixtral qwen2 qwen3 gemma3_text phi3 gpt_oss falcon opt bert"


def model_types():
    if not os.environ.get("TORCH_LOADERS_ALL_MODELS"):
        return f"{IGNORING} {RESPECTING}".split()
    from transformers.models.auto import modeling_auto as auto

    return sorted({*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES})


@pytest.mark.parametrize("model_type", model_types())
def test_a_model_is_listed_if_and_only_if_packed_documents_see_each_other(model_type):
    from tests.frameworks.tiny_models import leak, tiny_model

    try:
        found = leak(model := tiny_model(model_type))
    except Exception as error:
        if model_type in {*IGNORING_BOUNDARIES, *RESPECTING.split()}:
            raise
        pytest.skip(f"it cannot be made tiny: {error!r:.80}")
    assert ignores_boundaries(model.config) == (found > 2e-5), found


def test_an_unknown_type_is_judged_by_its_layers():
    import transformers

    config = transformers.PreTrainedConfig()
    config.layer_types = ["full_attention", "sliding_attention"]
    assert not ignores_boundaries(config)
    config.layer_types = ["full_attention", "linear_attention"]
    assert ignores_boundaries(config)
