"""Conversations in OpenAI's or ShareGPT's spelling, or as Arrow stores them, brought to that of transformers."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import RowError

Message = dict[str, Any]

ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "ipython"})
REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLE_OF = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_WEIGHTS = ("weight", "loss_weight")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MAY_BE_NULL = ("default", "const")  # in a JSON schema


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    muted: frozenset[int] = frozenset()  # the messages of weight 0

    def answers(self) -> tuple[int, ...]:
        return tuple([number for number, message in enumerate(self.messages) if message["role"] == "assistant"])

    def then(self, more: Conversation) -> Conversation:
        muted = self.muted | {len(self.messages) + number for number in more.muted}
        return Conversation(self.messages + more.messages, self.tools, muted)

    def cut(self, start: int, stop: int | None = None) -> Conversation:
        messages = self.messages[start:stop]
        muted = frozenset(number - start for number in self.muted if 0 <= number - start < len(messages))
        return Conversation(messages, self.tools, muted)


def plain(value: Any, mend: Callable[[str], str]) -> Any:
    """A copy made of JSON's types, with each text mended."""
    if isinstance(value, str):
        return mend(str.__str__(value))
    if isinstance(value, Mapping):
        return {key: plain(item, mend) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, mend) for item in value]
    if isinstance(value, np.ndarray | np.generic):  # a row holds a list of numbers as an array
        return plain(value.tolist(), mend)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(vars(value), mend)
    return value


def _decoded(value: Any, mend: Callable[[str], str]) -> Any:
    """What a JSON text holds. Any other value comes back as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return plain(json.loads(value), mend)
    return value


def holds_messages(value: Any) -> bool:
    """Whether a prompt or an answer is not plain text. A text that is the JSON of a list of messages is not."""
    if not isinstance(value, str):
        return True
    found = _decoded(value, str) if value.startswith("[") else None
    return isinstance(found, list) and bool(found) and all(map(_is_message, found))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), str)


def read_conversation(value: Any, column: str, mend: Callable[[str], str], system: Any = None) -> Conversation:
    """The messages in `value`. `system` is the row's column of that name, which belongs to ShareGPT's spelling."""
    if type(value) is list and value and all(map(_is_simple, value)):
        return Conversation([{"role": message["role"], "content": mend(message["content"])} for message in value])
    found = _decoded(plain(value, mend), mend)
    found = [_decoded(message, mend) for message in found] if isinstance(found, list) else []
    if not found or not all(map(_is_message, found)):
        expected = 'a list of messages, each like {"role": "user", "content": "..."} or {"from": "gpt", "value": "..."}'
        raise RowError(f"column {column!r} must hold {expected}, found {value!r:.80}")
    # Arrow gives every message the fields of all, and every call the arguments of all. Elsewhere a null is meant.
    is_filled = len({frozenset(message) for message in found}) == 1
    messages, muted = [], set()
    if isinstance(system, str) and system and found[0].get("from") not in (None, "system"):
        messages.append({"role": "system", "content": mend(system)})
    for number, given in enumerate(found):
        try:
            message = _message({key: item for key, item in given.items() if item is not None}, is_filled, mend)
            weights = [message.pop(name) for name in _WEIGHTS if name in message]
            if not all(isinstance(weight, int | float) and weight >= 0 for weight in weights):
                raise RowError(f"the weight must be 0 or 1, found {weights[0]!r:.40}")
        except RowError as error:
            raise RowError(f"column {column!r} must hold a list of messages, but in message {number} {error}") from None
        if not all(weights):
            muted.add(len(messages))
        messages.append(message)
    return Conversation(messages, None, frozenset(muted))


def _is_simple(message: Any) -> bool:
    if type(message) is not dict or len(message) != 2:
        return False
    return type(message.get("content")) is str and message.get("role") in ("user", "assistant", "system")


def _message(given: Message, is_filled: bool, mend: Callable[[str], str]) -> Message:
    named: str = given.pop("role", None) or given.pop("from")
    role = _ROLE_OF.get(named.strip().lower(), named)
    content = given.pop("content" if "content" in given else "value", None)
    calls = _as_list(_decoded(given.pop("tool_calls", None) or given.pop("function_call", None), mend) or [])
    if named.strip().lower() in ("function_call", "tool_call") and not calls:
        thought, end, rest = content.rpartition("</think>") if _opens_with_thought(content) else ("", "", content)
        calls, content = _as_list(_decoded(rest, mend)), thought + end
    if _is_parts(content, role):
        content = _content_of(content, given, calls, mend)
    if content is None:
        if not (calls or any(given.get(name) for name in (*REASONING, "refusal", "tool_responses", "function_calls"))):
            raise RowError("there is no content")
        content = given.pop("refusal", "")
    elif isinstance(content, int | float):
        content = json.dumps(content)
    elif not isinstance(content, str) and role not in ("tool", "ipython") and not _is_parts(content, role):
        raise RowError(f"the content must be text or a list of parts, found {content!r:.60}")
    message = {"role": role, "content": content, **given}
    if calls:
        message["tool_calls"] = [_call(_decoded(call, mend), is_filled, mend) for call in calls]
    return message


def _opens_with_thought(content: Any) -> bool:
    return isinstance(content, str) and content.lstrip().startswith("<think>")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_parts(content: Any, role: str) -> bool:
    if not isinstance(content, list):
        return False
    if role in ("tool", "ipython"):  # whose result may be any list
        return any(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content)
    return all(isinstance(part, str) or (isinstance(part, dict) and part.get("type")) for part in content)


def _content_of(parts: list[Any], fields: Message, calls: list[Any], mend: Callable[[str], str]) -> str | list[Any]:
    """The parts as one text if they are all text. Reasoning moves to `fields`, and calls to `calls`."""
    kept: list[Any] = []
    for given in parts:
        part = _without_nulls(given) if isinstance(given, dict) else {"type": "text", "text": given}
        kind = part.get("type")
        value = next((part[key] for key in ("text", "value", kind) if key in part), None)
        if kind in (*_TEXT_PARTS, "refusal"):
            if not isinstance(value, str):
                raise RowError(f"a part of the content has no text: {given!r:.60}")
            kept.append({"type": "text", "text": value})
        elif kind in REASONING and isinstance(value, str):
            fields["reasoning_content"] = fields.get("reasoning_content", "") + value
        elif kind == "tool_call" and value is not None:
            calls.extend(_as_list(_decoded(value, mend)))
        else:
            kept.append(part)
    return "".join(part["text"] for part in kept) if all(part.get("type") == "text" for part in kept) else kept


def _call(given: Any, is_filled: bool, mend: Callable[[str], str]) -> Message:
    call = {key: item for key, item in given.items() if item is not None} if isinstance(given, dict) else {}
    if "function" not in call:
        call = {key: call.pop(key) for key in ("id", "type") if key in call} | {"function": call}
    if not isinstance(function := _decoded(call["function"], mend), dict) or not isinstance(function.get("name"), str):
        raise RowError(f'a tool call must be like {{"name": "...", "arguments": {{...}}}}, found {given!r:.80}')
    function = {key: item for key, item in function.items() if item is not None}
    arguments = function.pop("parameters", {}) if "arguments" not in function else function["arguments"]
    if isinstance(arguments, str):  # text that is no JSON object stays text, such as code for an interpreter
        found = _decoded(arguments.strip() or "{}", mend)
        arguments = found if isinstance(found, dict) else arguments
    elif is_filled:
        arguments = _without_nulls(arguments)
    return ({} if "type" in call else {"type": "function"}) | call | {"function": function | {"arguments": arguments}}


def read_tools(value: Any, column: str, mend: Callable[[str], str]) -> list[Any] | None:
    """The definitions in `value`, or None if there are none: given [], some templates announce tools all the same."""
    found = plain(value, mend)
    found = _decoded(found.strip() or "null", mend) if isinstance(found, str) else found
    if found is None or found != found:  # pandas writes NaN for what is missing
        return None
    tools = [_decoded(tool, mend) for tool in _as_list(found)]
    if not all(isinstance(tool, dict) or callable(tool) for tool in tools):
        raise RowError(f"column {column!r} must hold a list of tool definitions or its JSON, found {value!r:.80}")
    if _without_nulls(tools, _MAY_BE_NULL) != tools:  # Arrow has filled in the fields of other tools
        tools = _without_nulls(tools)
    return [tool if callable(tool) else _tool(tool, mend) for tool in tools] or None


def _tool(tool: Message, mend: Callable[[str], str]) -> Message:
    if "function" not in tool and "name" in tool and tool.get("type", "function") == "function":
        tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
    if isinstance(function := tool.get("function"), dict) and "parameters" in function:
        function["parameters"] = _decoded(function["parameters"], mend)
    return tool


def _without_nulls(value: Any, spared: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item, spared) for key, item in value.items() if item is not None or key in spared}
    return [_without_nulls(item, spared) for item in value] if isinstance(value, list) else value
