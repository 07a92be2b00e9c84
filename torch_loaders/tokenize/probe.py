"""Odd strings, on which a faster back end must agree with `tokenizers` before it is trusted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

_TEXTS = (
    "",
    " ",
    "\n",
    "a",
    " a ",
    "Hello, world! It's we'll THEY'RE I'M don’t ''s 'tis 'ſ.",
    "  two  spaces   three\tand\t\ttabs \n \r\n\r\n  \n\n\n end  ",
    "1 12 123 1234 12345 3.14159 1,000,000 x2y  42\n 7 ²½ ٣٤٥ １２３ Ⅷ",
    "def f(x):\n    return {'a': x**2, \"b\": [0xFF]}  # <tag/> a_b.c->d\n\n\tpath/to/file\n/",
    "camelCase HTTPServer ǅungla İstanbul STRAẞE ΣΊΣΥΦΟΣ ﬁne",
    "caf\u00e9 cafe\u0301 \u212b \u1100\u1161\u11a8 a\u0323\u0307 a\u0307\u0323 \u0301 ｆｕｌｌ",
    "日本語のテキスト、中文，한국어 русский العربية עברית हिन्दी ไทย 𠮷",
    "👩‍👩‍👧‍👦 🇩🇪 ❤️ 🙂🙂x \U0001fae8 \U0010ffff \ue000 \ufffd",
    "a\u00a0b\u2003c\u2028d\u2029e\u3000f\u200bg\ufeffh\u0085i\u180ej\u00adk \u00a0 ",
    "\x00\x01\x08\x0b\x0c\x1b[0m\x1c\x1f\x7f\x9f",
    "▁a ▁▁ Ġ Ċ ##ing <0x0A> <unk> [UNK]",
    "a" * 300 + " " * 130 + "=" * 170 + "\n" * 70 + "9" * 50,
)


def probe_texts(added_tokens: Sequence[Any]) -> list[str]:
    """The fixed strings, and added tokens of every kind beside words, spaces and one another."""
    kinds: dict[Any, list[str]] = {}
    for token in added_tokens:
        flags = tuple(getattr(token, flag) for flag in ("special", "normalized", "lstrip", "rstrip", "single_word"))
        kinds.setdefault(flags, []).append(token.content)
    chosen = [token for tokens in kinds.values() for token in tokens[:8] + tokens[8:][-8:]]
    around = [f"{token}a{token}b {token} c  {token}\n{token}{token[:-1]} {token.upper()} {token}" for token in chosen]
    # Long texts take another path through some libraries.
    return [*_TEXTS, *around, " ".join([*_TEXTS, *around[:8]]) * 4]
