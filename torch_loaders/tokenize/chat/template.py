"""`Template`: a chat template with its options, and the form in which it takes content and arguments."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from ...core.errors import RowError
from ...core.node import lazy
from .spelling import Conversation, Message

Span = tuple[int, int]

_GENERATION = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_WORD = "Probe7301"
_QUESTION = {"role": "user", "content": "Why?"}


@contextlib.contextmanager
def _as_row_error() -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # templates raise on conversations that they do not allow
        raise RowError(f"the chat template failed: {error}") from error


class Template:
    def __init__(self, tokenizer: Any, text: str, options: dict[str, Any]) -> None:
        from transformers import PreTrainedTokenizerBase
        from transformers.utils.chat_template_utils import render_jinja_template

        self.tokenizer, self.text, self.options = tokenizer, text, options
        self.has_markers = bool(_GENERATION.search(text))
        self.reads_tools = bool(re.search(r"\btools\b", text))
        variables = tokenizer.special_tokens_map | options
        self._jinja = functools.partial(render_jinja_template, chat_template=text, **variables)
        self._has_own_method = type(tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template
        self._takes: dict[str, bool] = {}

    def apply(self, messages: list[Message], tools: Any, prompt: bool = False, **more: Any) -> Any:
        options = self.options | more | {"chat_template": self.text, "add_generation_prompt": prompt}
        with _as_row_error():
            return self.tokenizer.apply_chat_template(messages, tools=tools, **options)

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        """The text of the messages; with `prompt`, followed by the prompt for an answer."""
        if self._has_own_method:
            return self.apply(messages, tools, prompt, tokenize=False)
        with _as_row_error():  # `apply_chat_template` would copy the messages first, which takes half as long again
            return self._jinja([messages], tools, add_generation_prompt=prompt)[0][0]

    def generated(self, messages: list[Message], tools: Any, prompt: bool, text: str) -> list[Span]:
        """The characters of the messages' `text` that `{% generation %}` encloses."""
        with _as_row_error():
            texts, spans = self._jinja(
                [messages], tools, add_generation_prompt=prompt, return_assistant_tokens_mask=True
            )
        if len(texts[0]) != len(text):
            raise RowError("the chat template gave two different texts for this conversation")
        return spans[0]

    def fitted(self, conversation: Conversation) -> Conversation:
        """The conversation in the form that this template renders properly."""
        messages = conversation.messages
        if self._needs_parts or any(
            len(m) > 2 or type(m["content"]) is not str or m["role"] == "developer" for m in messages
        ):
            return conversation._replace(messages=list(map(self._fitted, messages)))
        return conversation

    def _fitted(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        if role == "developer" and "developer" not in self.text:
            role = "system"
        if isinstance(content, list) and role not in ("tool", "ipython"):
            if kinds := [part["type"] for part in content if not self._takes_part(part)]:
                raise RowError(f"the chat template cannot render content of type {kinds[0]!r}")
        elif not isinstance(content, str) and not self._takes_results(content):
            content = _json(content)
        if self._needs_parts and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        message = message | {"role": role, "content": content}
        if "tool_calls" in message and self._needs_json_arguments:
            message["tool_calls"] = list(map(_with_json_arguments, message["tool_calls"]))
        return message

    def _tried(self, *messages: Message) -> str:
        try:
            return self.render(list(messages))
        except RowError:
            return ""

    def _shows(self, *messages: Message) -> bool:
        """Whether the probe's word is rendered, and not as Python prints a dict."""
        text = self._tried(*messages)
        return _WORD in text and f": '{_WORD}'}}" not in text

    @lazy
    def _needs_parts(self) -> bool:
        forms = (_WORD, [{"type": "text", "text": _WORD}])
        as_text, as_parts = (self._shows({"role": "user", "content": content}) for content in forms)
        return as_parts and not as_text

    @lazy
    def _needs_json_arguments(self) -> bool:
        as_dict, as_text = (self._shows(_QUESTION, _calling(form)) for form in ({"a": _WORD}, _json({"a": _WORD})))
        return as_text and not as_dict

    def _takes_results(self, content: Any) -> bool:
        """Whether a tool's result may be a dict or a list, as `content` is."""
        if (kind := f"result {type(content).__name__}") not in self._takes:
            sample = {"a": _WORD} if isinstance(content, dict) else [{"a": _WORD}]
            result = {"role": "tool", "name": "f", "tool_call_id": "123456789", "content": sample}
            self._takes[kind] = self._shows(_QUESTION, _calling("{}" if self._needs_json_arguments else {}), result)
        return self._takes[kind]

    def _takes_part(self, part: Message) -> bool:
        """Whether a part that is no text, such as an image, leaves a trace."""
        if (kind := part["type"]) != "text" and kind not in self._takes:
            text = {"type": "text", "text": _WORD}
            alone, both = ({"role": "user", "content": parts} for parts in ([text], [{"type": kind, kind: ""}, text]))
            self._takes[kind] = self._shows(both) and self._tried(both) != self._tried(alone)
        return kind == "text" or self._takes[kind]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _calling(arguments: Any) -> Message:
    call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _with_json_arguments(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    return (
        call if isinstance(arguments, str) else call | {"function": call["function"] | {"arguments": _json(arguments)}}
    )
