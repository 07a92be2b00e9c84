"""Real tokenizers and awkward texts, shared by the tests."""

import functools
import random

from torch_loaders.core.columns import Columns

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"
XLMR = "FacebookAI/xlm-roberta-base"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PIECES = [
    *"the quick Brown fox isn't 12 345 2024 3.5 naïve Ünï 日本語 мир مرحبا 🙂 👩‍👧 ﬁ ½ ▁ ## _x -> ... ' 's".split(),  # noqa: SIM905
    *(" ", " ", " ", "  ", "\n", "\r\n", "\t", "\u00a0", "\u2028", "\x00", "e\u0301", "\ufeff", "a" * 120),
    *("<|endoftext|>", "[SEP]", "[MASK]", "</s>", "<mask>", "<extra_id_3>", "<|im_end|>", "<pad>"),
]


def odd_texts(count=120, seed=0):
    rng = random.Random(seed)
    # SmolLM2's tokenizer.json splits the third otherwise than its class does. In the fourth, Unigram scores tie.
    fixed = ["", " ", "x  1", " ".join(f"close() {'-' * dashes}> of" for dashes in range(1, 40))]
    return fixed + ["".join(rng.choices(PIECES, k=rng.randrange(1, 40))) for _ in range(count - len(fixed))]


@functools.cache
def reference(name):
    """The transformers tokenizer. Tests that change one load their own."""
    return load(name)


def load(name, **options):
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, local_files_only=True, **options)
    except (OSError, ValueError):
        return AutoTokenizer.from_pretrained(name, **options)


def run(stage, **columns):
    """The stage's result for these columns, as lists."""
    count = len(next(iter(columns.values())))
    rows = stage(Columns(columns, count), None).rows()
    return {
        name: [row[name].tolist() if hasattr(row[name], "tolist") else row[name] for row in rows] for name in rows[0]
    }
