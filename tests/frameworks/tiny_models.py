"""A tiny model of any type that transformers has, and whether documents in one packed row see each other in it."""

import contextlib

import torch
import transformers

VOCABULARY = 64
_SIZES = {
    "vocab_size": VOCABULARY,
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "emb_dim", "dim"), 32),
    **dict.fromkeys(("embedding_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim", "d_inner", "dff", "hidden_dim", "lru_width"), 32),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "encoder_layers", "num_layers"), 4),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"), 4),
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim", "mamba_d_head", "mamba_head_dim"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("mamba_d_state", "state_size", "ssm_state_size", "mamba_chunk_size", "chunk_size"), 8),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "mamba_n_groups"), 1),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16),
    "rotary_dim": 8,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "mamba_d_ssm": 64,
    "vocab_size_per_layer_input": VOCABULARY,
}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_HYBRID = {"layers_block_type": ["mamba", "hybrid", "mamba", "hybrid"], "n_mamba_heads": 2, "use_mamba_kernels": False}
_SPECIAL = {
    "mamba2": {"num_heads": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 2},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "zamba": _HYBRID,
    "zamba2": _HYBRID,
    "luke": {"entity_vocab_size": 8},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
}


def tiny_model(model_type, **options):
    kind = transformers.CONFIG_MAPPING[model_type]
    assert "text_config" not in kind.sub_configs, "its text model has a type of its own"
    default = kind()
    sizes = {}
    for name, size in _SIZES.items():
        with contextlib.suppress(Exception):  # some are computed, and some differ by layer
            if hasattr(default, name) and not isinstance(getattr(kind, name, None), property):
                sizes[kind.attribute_map.get(name, name)] = size
    config = kind(**sizes | _SPECIAL.get(model_type, {}) | options)
    is_masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    auto = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < 30e6, "not tiny"
    torch.manual_seed(0)
    return auto.from_config(config).float().eval()


def leak(model):
    """How much the second document's logits change with the first one's tokens."""
    positions = torch.tensor([[*range(8), *range(8)]])
    logits = []
    for first in (range(3, 11), range(21, 29)):
        tokens = torch.tensor([[*first, *range(11, 19)]])
        with torch.no_grad():
            logits.append(model(input_ids=tokens, position_ids=positions, use_cache=False).logits[0, 8:])
    return float((logits[0] - logits[1]).abs().max() / logits[0].abs().max())
