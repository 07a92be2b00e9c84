"""The models of transformers in which the documents of a packed row see each other, whatever `position_ids` say."""

from __future__ import annotations

from typing import Any

IGNORING_BOUNDARIES = frozenset(
    """
    albert axk2 bailing_hybrid bamba bart big_bird bigbird_pegasus blenderbot blenderbot-small bloom convbert cpmant
    deberta deberta-v2 deepseek_v32 deepseek_v4 distilbert esmc eurobert falcon_h1 falcon_mamba flaubert fnet funnel
    glm_moe_dsa granitemoehybrid gte hy_v4 ibert inkling2_loop_text inkling2_text inkling_text jamba
    jina_embeddings_v3 kimi_linear lara_mini layoutlm lfm2 lfm2_moe lfm3 longformer luke mamba mamba2 marian mbart
    megatron-bert minimax mobilebert modernbert mpnet mpt mvp nemotron_h nomic_bert nystromformer olmo_hybrid
    openai-gpt pegasus plbart prophetnet qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_moe_text qwen4_text
    recurrent_gemma reformer rembert roformer rwkv squeezebert tapas trocr ultrabert xlm xlnet xlstm yoso zamba zamba2
    """.split()  # noqa: SIM905
)
"""Found by running a tiny model of each type, as tests/frameworks/test_model_types.py does."""

_LAYERS_WITHOUT_MASK = {"conv", "hybrid", "hybrid_sliding", "linear_attention"}


def ignores_boundaries(config: Any) -> bool:
    """A type that is not listed, such as a newer one, is judged by its layers."""
    layers = getattr(config, "layer_types", None) or ()
    return config.model_type in IGNORING_BOUNDARIES or not _LAYERS_WITHOUT_MASK.isdisjoint(layers)
