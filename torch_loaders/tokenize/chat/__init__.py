"""The steps that give ids with a loss mask: from conversations, prompts with completions, and preference pairs.

A row's `spelling` is made uniform, and the `template` renders it. `marks` show where each message's text went, and
`turns` finds the answers around them. A `transcript` holds the result, which `encoding` turns into ids and a mask.
`stage` is the base of the steps in `conversation` and `completion`.
"""

from .completion import TokenizeAlpaca, TokenizeCompletion, TokenizePreference
from .conversation import TokenizeChat

__all__ = ["TokenizeAlpaca", "TokenizeChat", "TokenizeCompletion", "TokenizePreference"]
