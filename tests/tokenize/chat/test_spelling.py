"""One conversation gives the same row in every spelling and from every source."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torch_loaders as tl
from tests.support import items
from tests.tokenize.chat.chats import (
    answers,
    assistant,
    call,
    chat,
    chat_stage,
    system,
    template,
    tool,
    trl_template,
    user,
)
from tests.tokenize.tokenizers_under_test import SMOL, reference, run
from torch_loaders.core.errors import RowError

QWEN = trl_template("qwen2_5")
TOOLS = [tool("tide", port="string"), tool("moon", day="integer")]
CALLS = [call("tide", {"port": "Århus"}), call("moon", {"day": 7})]
MESSAGES = [
    *(system("Be brief."), user("High water?"), assistant("", tool_calls=CALLS)),
    *({"role": "tool", "content": '{"metres": 2}'}, assistant("Two metres.")),
]
AS_TEXT = [call(each["function"]["name"], json.dumps(each["function"]["arguments"], indent=1)) for each in CALLS]


def parts(*texts, key="text"):
    return [{"type": "text", key: text} for text in texts]


SPELLINGS = {
    "transformers": {"messages": MESSAGES, "tools": TOOLS},
    "JSON": {"messages": json.dumps(MESSAGES), "tools": json.dumps(TOOLS)},
    "JSON of each": {"messages": list(map(json.dumps, MESSAGES)), "tools": list(map(json.dumps, TOOLS))},
    "OpenAI": {
        "messages": [
            *({"role": "developer", "content": "Be brief."}, user(parts("High ", "water?"))),
            assistant(None, tool_calls=[each | {"id": "1"} for each in AS_TEXT], refusal=None),
            {"role": "tool", "tool_call_id": "1", "content": parts('{"metres": 2}')},
            assistant(parts("Two metres."), weight=1, tool_calls=[]),
        ],
        "tools": TOOLS,
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "High water?"},
            {"from": "function_call", "value": json.dumps([each["function"] for each in CALLS])},
            {"from": "observation", "value": '{"metres": 2}'},
            {"from": "gpt", "value": "Two metres."},
        ],
        "system": "Be brief.",
        "tools": json.dumps([each["function"] for each in TOOLS]),
    },
    "mixed": {
        "messages": [
            *(MESSAGES[0], {"role": "Human", "content": parts("High water?", key="value")}),
            {
                "role": "model",
                "content": [{"type": "tool_call", "value": json.dumps(each["function"])} for each in CALLS],
            },
            *({"role": "function", "content": '{"metres": 2}'}, {"role": "Assistant", "content": "Two metres."}),
        ],
        "functions": [each["function"] for each in TOOLS],
    },
}


def ids_of(messages, tools=None, text=QWEN):
    return reference(SMOL).apply_chat_template(messages, tools, chat_template=text)["input_ids"]


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_row(name):
    stage, before = chat_stage(chat_template=QWEN), json.dumps(SPELLINGS[name])
    row = run(stage, **{column: [value] for column, value in SPELLINGS[name].items()})
    assert row["input_ids"] == [ids_of(MESSAGES, TOOLS)]
    assert row == run(stage, messages=[MESSAGES], tools=[TOOLS])
    assert not stage.counts and json.dumps(SPELLINGS[name]) == before


def test_every_source_gives_the_same_rows(tmp_path):
    import datasets

    other = [
        user("Moon?"),
        assistant("Wait.", tool_calls=[call("moon", {"hours": [1, 2]})], weight=0),
        *chat("Well?", "Full."),
    ]
    rows = [
        {"messages": MESSAGES, "tools": TOOLS},
        {"messages": other, "tools": TOOLS[1:]},
        {"messages": chat("a", "b"), "tools": []},
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pq.write_table(table := pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert table.to_pylist()[0]["messages"][2]["tool_calls"][0]["function"]["arguments"]["day"] is None
    sources = [tl.read_jsonl(tmp_path / "a.jsonl"), tl.read_parquet(tmp_path / "a.parquet")]
    sources += [tl.from_huggingface(datasets.Dataset(table)), tl.from_huggingface(datasets.Dataset.from_list(rows))]
    first, *others = (items(source.tokenize_chat(SMOL, chat_template=QWEN)) for source in sources)
    assert [row["input_ids"] for row in first] == [ids_of(row["messages"], row["tools"] or None) for row in rows]
    assert others == [first] * 3


def test_a_null_that_is_meant_is_kept():
    tools = [tool("tide", port="string")]
    tools[0]["function"]["parameters"]["properties"]["port"]["default"] = None
    messages = [user("Tide?"), assistant("", tool_calls=[call("tide", {"port": None})])]
    filled = [user("Tide?", tool_calls=None), assistant(None, tool_calls=[call("tide", '{"port": null}')])]
    rows = run(chat_stage(chat_template=QWEN), messages=[messages, filled], tools=[tools] * 2)
    assert rows["input_ids"] == [ids_of(messages, tools)] * 2


def test_a_template_gets_the_form_that_it_renders_properly():
    printing = template(
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}."
    )
    stage = chat_stage(chat_template=printing)
    messages = [user("Tide?"), assistant("", tool_calls=CALLS[:1]), {"role": "tool", "content": {"ok": True}}]
    assert answers(stage, messages) == ['tide{"port": "Århus"}.']
    assert stage.decode(run(stage, messages=[messages])["input_ids"][0]).endswith('{"ok": true}.')
    llama = trl_template("llama3_1")
    assert run(chat_stage(chat_template=llama), messages=[messages])["input_ids"] == [ids_of(messages, None, llama)]


def test_an_image_needs_a_template_that_renders_it():
    messages, seeing = [user([{"type": "image"}, *parts("What?")]), assistant(parts("A cat."))], trl_template("smolvlm")
    assert run(chat_stage(chat_template=seeing), messages=[messages])["input_ids"] == [ids_of(messages, None, seeing)]
    with pytest.raises(RowError, match="cannot render content of type 'image'"):
        run(chat_stage(), messages=[messages])


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *((value, "each like") for value in (None, "text", [], [{"content": "a"}])),
        ([{"from": "human"}], "message 0 there is no content"),
        ([user("a"), assistant(None)], "message 1 there is no content"),
        ([user({"a": 1})], "content must be text"),
        ([user([{"type": "text"}])], "has no text"),
        ([assistant("a", weight="no")], "weight must be"),
        ([{"from": "function_call", "value": "{broken"}], "a tool call must be like"),
    ],
)
def test_a_bad_conversation_is_named(value, cause):
    with pytest.raises(RowError, match=f"must hold a list of messages.*{cause}") as error:
        run(chat_stage(), messages=[chat("a", "b"), value])
    assert error.value.index == 1


def test_bad_tools_are_an_error_unless_they_are_ignored():
    with pytest.raises(RowError, match="column 'tools' must hold a list of tool definitions"):
        answers(chat_stage(), chat("a", "b"), tools="hammer, saw")
    assert answers(chat_stage(tools=None), chat("a", "b"), tools="hammer, saw") == ["b<|im_end|>\n"]
