"""Documents, a tiny Llama and the loss that it has on each document alone: what every packed route must give."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models

import torch_loaders as tl

LENGTHS = [5, 3, 7, 2, 4, 6, 3, 1, 9]


def documents(masked=True):
    """Each ends with 0, which is also the pad id, as with tokenizers that pad with their EOS."""
    rng = np.random.default_rng(0)
    rows = [{"input_ids": [*rng.integers(2, 50, length - 1).tolist(), 0]} for length in LENGTHS]
    return (
        [row | {"loss_mask": [int(n != 1) for n in range(len(row["input_ids"]))]} for row in rows] if masked else rows
    )


def packed(masked=True):
    return tl.from_iterable(documents(masked)).pack(12, method="fit")


def tokenizer(**options):
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(50)}, "w1"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", mask_token="w1", **options)


def llama(attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, initializer_range=0.3, **sizes))
    model.config._attn_implementation = attention
    return model


def loss_alone(rows, ends=True):
    """The mean over all trained tokens. Without `ends`, a document's last token is not one of them."""
    model, losses = llama(), []
    for row in rows:
        tokens = torch.tensor(row["input_ids"])
        each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        trained = torch.tensor(row.get("loss_mask", [1] * len(tokens))[1:]).bool() & ((tokens[1:] != 0) | ends)
        losses += each[trained].tolist()
    return sum(losses) / len(losses)


def use_flash_on_cpu(monkeypatch):
    """transformers' own flash attention path, down to the two kernels, which need a GPU and are written out here."""
    from transformers import modeling_flash_attention_utils as flash

    def whole(q, k, v, causal=False, softmax_scale=None):
        heads_first = (each.transpose(1, 2) for each in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, is_causal=causal, scale=softmax_scale).transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal=False, softmax_scale=None):
        assert cu_seqlens_q.dtype == torch.int32 and max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
        pieces = zip(*(each[None].split(cu_seqlens_q.diff().tolist(), 1) for each in (q, k, v)), strict=True)
        return torch.cat([whole(*piece, causal, softmax_scale) for piece in pieces], 1)[0]

    kernels = whole, varlen, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
