"""`tokenize_chat`: which tokens carry loss, and what is refused or counted."""

import json
import random
import warnings

import pytest

import torch_loaders as tl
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
from tests.tokenize.tokenizers_under_test import GPT2, SMOL, T5, load, reference, run
from torch_loaders.core.errors import RowError
from torch_loaders.testing import check_pipe
from torch_loaders.tokenize.chat import TokenizeChat

pytestmark = pytest.mark.filterwarnings("ignore:tokenize_chat")

CHATS = [
    chat("Hi", "Hi", "Say 🙂 or assistant\n", "🙂 日本語", "Thanks"),
    [system("Be brief."), *chat("1+1?", "2")],
    chat("Anyone?"),
    chat("Welcome!", "Hello", "", first="assistant"),
    chat("", "", " ", "", "a", ""),
]
PLAIN = template("{{ m.content }}<|im_end|>")
MARKED = template(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>"
)
CALLING = [user("Tide?"), assistant("", tool_calls=[call("tide", {"port": "Hull"})])]


def test_ids_are_the_templates_and_loss_lies_on_answers_alone():
    stage = chat_stage()
    expected = [reference(SMOL).apply_chat_template(messages)["input_ids"] for messages in CHATS]
    assert run(stage, messages=CHATS)["input_ids"] == expected
    for messages in CHATS:
        said = [message["content"] + "<|im_end|>\n" for message in messages if message["role"] == "assistant"]
        assert answers(stage, messages) == said


@pytest.mark.parametrize("shown", ["m.content", "m.content | trim", "'!' * (m.content | length % 2) + m.content"])
def test_messages_may_quote_each_other_and_the_template(shown):
    """The reference builds each row turn by turn. A header ends with a special token, so that no token spans two."""
    words = ["<|im_start|>", "assistant", "<|im_end|>", "user", "\n", " ", "yes", "é🙂", "~73_1~", "x", "</think>", '"']
    text = template("<|endoftext|>{{ " + shown + " }}<|im_end|>", prompt="<|im_start|>assistant\n<|endoftext|>")
    by_hand = {"m.content": str, "m.content | trim": str.strip}.get(shown, lambda said: "!" * (len(said) % 2) + said)
    rng, encode = random.Random(0), reference(SMOL).encode
    chats = [chat(*("".join(rng.choices(words, k=rng.randrange(5))) for _ in range(4))) for _ in range(150)]
    rows = run(chat_stage(chat_template=text), messages=chats)
    for messages, ids, mask in zip(chats, rows["input_ids"], rows["loss_mask"], strict=True):
        expected = []
        for message in messages:
            expected += [(id, 0) for id in encode(f"<|im_start|>{message['role']}\n<|endoftext|>")]
            expected += [
                (id, message["role"] == "assistant") for id in encode(by_hand(message["content"]) + "<|im_end|>")
            ]
        assert list(zip(ids, mask, strict=True)) == expected, messages


def test_a_row_is_the_same_whichever_rows_came_before():
    text = template(
        "{{ '(loud) ' if m.content.endswith('!') }}{{ m.content }}{{ '(asked)' if '?' in m.content }}<|im_end|>"
    )
    chats = [chat("a", "one"), chat("a!", "one!"), chat("a?", "one?"), chat("one!", "one")]
    expected = [[said + "<|im_end|>"] for said in ("one", "(loud) one!", "one?(asked)", "one")]
    forwards, backwards = chat_stage(chat_template=text), chat_stage(chat_template=text)
    assert [answers(forwards, messages) for messages in chats] == expected
    assert [answers(backwards, messages) for messages in chats[::-1]] == expected[::-1]


def test_a_token_that_lies_partly_in_an_answer_is_trained():
    text = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    assert answers(chat_stage(chat_template=text), chat("a", "one", "b", "two")) == [" one\n", " two\n"]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("qwen3", {}, ["one<|im_end|>\n", "<think>\nso\n</think>\n\ntwo<|im_end|>\n"]),
        ("qwen3", {"enable_thinking": False}, ["one<|im_end|>\n", "so\n</think>\n\ntwo<|im_end|>\n"]),
        ("qwen3_thinking_2507", {}, ["one<|im_end|>\n", "so\n</think>\n\ntwo<|im_end|>\n"]),
        ("glm5", {}, ["</think>one<|user|>", "so</think>two"]),
        ("llama3_1_v2", {}, ["one<|eot_id|>", "two<|eot_id|>"]),
        ("phi3", {}, ["one<|end|>\n", "two<|end|>\n</s>"]),
    ],
)
def test_the_loss_begins_where_the_generation_prompt_ends(name, options, expected):
    messages = [
        user("a"),
        assistant("one", reasoning_content="hm"),
        user("b"),
        assistant("two", reasoning_content="so"),
    ]
    assert answers(chat_stage(True, chat_template=trl_template(name), template_options=options), messages) == expected
    by_row = chat_stage(True, chat_template=trl_template(name))
    assert answers(by_row, messages, chat_template_kwargs=options | {"unset": None}) == expected


def test_templates_that_treat_the_last_turn_specially():
    closed = chat_stage(chat_template=template("{{ m.content }}<|im_end|>", end="<|endoftext|>"))
    assert answers(closed, chat("a", "one", "b", "two")) == ["one<|im_end|>", "two<|im_end|><|endoftext|>"]
    forgetful = chat_stage(
        chat_template=template("{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>")
    )
    said = ["one<|im_end|>", "so</think>two<|im_end|>"]
    assert answers(forgetful, chat("a", "hm</think>one", "b", "so</think>two")) == said
    urging = template("{{ m.content }}{{ ' Think hard.' if loop.last and m.role == 'user' }}<|im_end|>")
    assert answers(chat_stage(chat_template=urging), [user("a"), assistant("one", name=["n"])]) == ["one<|im_end|>"]


@pytest.mark.parametrize("question", ["{{ system }}{{ m.content }}", "{{ m.content }}{{ system }}"])
def test_a_template_may_move_the_system_text(question):
    text = (
        "{% for m in messages[1:] %}{% set system = messages[0].content if loop.revindex <= 2 else '' %}"
        "{% if m.role == 'user' %}[INST]" + question + "[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    stage = chat_stage(True, chat_template=text)
    assert answers(stage, [system("one"), *chat("one", "one", "two", "two")]) == ["one</s>", "two</s>"]
    assert not stage.counts


@pytest.mark.parametrize(("text", "end"), [(PLAIN, "<|im_end|>"), (MARKED, "")])
def test_weights_and_train_on_choose_among_the_answers(text, end):
    messages = [
        user("a"),
        assistant("one"),
        user("b"),
        assistant("two", weight=0),
        user("c"),
        assistant("three", weight=1),
    ]
    assert answers(chat_stage(chat_template=text), messages) == ["one" + end, "three" + end]
    last = chat_stage(chat_template=text, train_on="last")
    assert answers(last, messages) == ["three" + end] and answers(last, messages[:4]) == []
    whole = reference(SMOL).apply_chat_template(messages, chat_template=text, tokenize=False)
    assert answers(chat_stage(chat_template=text, train_on="all"), messages) == whole.split("two" + end)
    assert answers(chat_stage(chat_template=text, train_on="all"), messages[:2]) == [
        whole.split("<|im_start|>user\nb")[0]
    ]


def test_the_generation_prompt_is_added_and_not_trained():
    stage, chats = chat_stage(add_generation_prompt=True), [chat("a", "one", "b"), chat("a", "one"), chat("a")]
    expected = reference(SMOL).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert run(stage, messages=chats)["input_ids"] == expected
    assert [answers(stage, messages) for messages in chats] == [["one<|im_end|>\n"]] * 2 + [[]]
    assert not stage.counts


def test_truncation_cuts_ids_and_mask_alike():
    whole, cut = (run(chat_stage(max_length=length), messages=CHATS) for length in (None, 36))
    assert cut == {name: [row[:36] for row in rows] for name, rows in whole.items()}
    left = run(TokenizeChat(load(SMOL, truncation_side="left"), max_length=9), messages=CHATS)
    assert left == {name: [row[-9:] for row in rows] for name, rows in whole.items()}


@pytest.mark.parametrize(
    "text", [template("{{ m.content }}", messages="messages|reverse"), template("{{ m.content }}", prompt="Answer:")]
)
def test_a_template_whose_turns_cannot_be_found_is_an_error(text):
    with pytest.raises(RowError, match=r"cannot tell where .* message 1.*generation") as error:
        run(chat_stage(chat_template=text), messages=[chat("alone"), chat("question", "reply")])
    assert error.value.index == 1


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (template("{{ m.content if m.role == 'user' }}"), 0),  # though the header holds the same word
        (template("{{ m.content if m.role != 'user' }}"), 1),
        (template("{{ m.content | e }}"), 3),
        (template("{{ m.content[:20] }}"), 3),
        (template("{{ m.content | upper if m.role == 'assistant' else m.content }}"), 2),
        (MARKED.replace("{% else %}{{ m.content }}", "{% else %}?"), 0),
    ],
)
def test_a_text_that_is_lost_or_changed_is_an_error(text, number):
    messages = [system("system"), *chat("user", "assistant", "Is 1 < 2, or is it not?")]
    with pytest.raises(RowError, match=f"lost or changed the text of message {number}"):
        run(chat_stage(chat_template=text), messages=[messages])


def test_errors_name_file_and_line(tmp_path):
    rows = [chat("a", "b"), [user("a"), {"role": "oracle", "content": "b"}]]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    with pytest.raises(tl.DataError, match=r"a\.jsonl, line 2: message 1 has the unknown role 'oracle'"):
        list(tl.read_jsonl(tmp_path / "a.jsonl").tokenize_chat(SMOL))
    with pytest.raises(tl.DataError, match=r"a\.jsonl, line 1: no column 'turns' \(it has \['messages'\]\)"):
        list(tl.read_jsonl(tmp_path / "a.jsonl").tokenize_chat(SMOL, "turns"))
    assert answers(chat_stage(), [*rows[1], assistant("c")]) == ["c<|im_end|>\n"]


@pytest.mark.parametrize(
    ("kind", "options", "row"),
    [
        ("rows_without_loss", {}, {"messages": chat("a")}),
        ("truncated_rows", {"max_length": 35}, {"messages": chat("a", "b " * 40)}),
        ("doubled_eos", {}, {"messages": chat("a", "b<|im_end|>")}),
        ("doubled_bos", {"chat_template": "{{ bos_token }}" + PLAIN}, {"messages": chat("a", "b")}),
        ("rows_with_unrendered_tools", {}, {"messages": chat("a", "b"), "tools": [tool("tide")]}),
        ("rows_with_unrendered_calls", {}, {"messages": [*CALLING, *chat("a", "b")]}),
        ("rows_with_unrendered_reasoning", {}, {"messages": [user("a"), assistant("b", thinking="hm")]}),
        ("rows_with_unknown_roles", {}, {"messages": [{"role": "agent", "content": "c"}, *chat("a", "b")]}),
        ("rows_with_unused_system_column", {}, {"messages": chat("a", "b"), "system": "Be brief."}),
        (
            "rows_with_unrendered_call_text",
            {"chat_template": trl_template("gptoss")},
            {"messages": [user("a"), assistant("Wait", tool_calls=[call("tide", {})]), *chat("b", first="assistant")]},
        ),
        ("rows_without_tools_column", {"tools": "tolls"}, {"messages": chat("a", "b")}),
        (
            "rows_with_unrendered_system",
            {"chat_template": template("{{ m.content if m.role != 'system' or loop.length == 2 }}<|im_end|>")},
            {"messages": [system("Be brief."), *chat("a", "b")]},
        ),
        (
            "rows_with_unmarked_answers",
            {"chat_template": MARKED.replace("{% generation %}", "{{ m.thinking }}{% generation %}")},
            {"messages": [user("a"), assistant("b", thinking="hm")]},
        ),
    ],
)
def test_what_is_amiss_is_counted_and_warned_of_once(kind, options, row):
    stage = chat_stage(**options)
    with pytest.warns(UserWarning, match=kind) as told:
        for _ in range(2):
            run(stage, **{name: [value] * 2 for name, value in row.items()})
    assert stage.counts == {kind: 4} and len(told) == 1


def test_a_call_without_a_header_is_found():
    exchange = [*CALLING, {"role": "tool", "content": "2"}, assistant("Two")]
    first, _, second, last = answers(chat_stage(True, chat_template=trl_template("deepseekv3")), exchange * 2)
    assert second == "\n" + first.removeprefix("<｜tool▁calls▁begin｜>") and last == "Two<｜end▁of▁sentence｜>"


def test_a_call_that_the_template_leaves_out_teaches_no_silence():
    assert answers(chat_stage(), [*CALLING, {"role": "tool", "content": "2"}, assistant("Two")]) == ["Two<|im_end|>\n"]


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "then",
    [lambda pipe: pipe.cache(), lambda pipe: pipe.batch(2, pad="longest").prefetch(2, workers=2, processes=True)],
)
def test_counts_and_warnings_pass_through_caches_and_workers(then, tmp_path):
    for file in range(2):
        rows = [{"messages": chat("word " * 40 * (number % 2), f"b{file}")} for number in range(6)]
        (tmp_path / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        pipe = then(tl.read_jsonl(tmp_path / "*.jsonl").tokenize_chat(SMOL, max_length=50))
        pipe.head(2)
        list(pipe)
    assert pipe.counts == {"truncated_rows": 6, "rows_without_loss": 6}
    ours = [str(each.message) for each in told if "tokenize_chat" in str(each.message)]
    assert len(ours) == 2 and all(".jsonl, line 2" in message for message in ours)


@pytest.mark.timeout(120)
def test_the_promises_hold():
    rows = [{"messages": chat(f"Double {n}", f"{2 * n}"), "id": n} for n in range(12)]
    chats = tl.from_iterable(rows).tokenize_chat(SMOL, keep="id")
    check_pipe(lambda: chats.shuffle(0).shard().batch(2, pad="longest").with_labels())


def test_lone_surrogates_are_replaced():
    assert answers(chat_stage(), chat("a", "b\ud800")) == ["b\ufffd<|im_end|>\n"]
    assert answers(chat_stage(), json.dumps(chat("a", "b\ud800"))) == ["b\ufffd<|im_end|>\n"]


def test_a_tokenizer_without_a_template_says_what_to_pass():
    with pytest.raises(ValueError, match="no chat template: pass one as chat_template"):
        TokenizeChat(GPT2).prepare()


def test_other_kinds_of_tokenizer():
    from transformers import ByT5Tokenizer

    without_offsets = TokenizeChat(ByT5Tokenizer(), chat_template=template("{{ m.content }}."))
    assert answers(without_offsets, chat("a", "né", "b", "two")) == ["né.", "two."]
    text = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    assert answers(TokenizeChat(T5, chat_template=text), chat("a", "one  more", "b", "two")) == [
        "one more</s>",
        "two</s>",
    ]


def test_a_tokenizers_own_templates_and_method_are_used():
    class Own(type(reference(SMOL))):
        def apply_chat_template(self, *arguments, **options):
            return "Hear: " + super().apply_chat_template(*arguments, **options)

    tokenizer = Own.from_pretrained(
        SMOL, chat_template={"default": PLAIN, "tool_use": "{{ tools[0].function.name }}" + PLAIN}
    )
    stage = TokenizeChat(tokenizer)
    rows = run(stage, messages=[chat("a", "b")] * 2, tools=[None, [tool("tide")]])
    assert [stage.decode(ids).split("<")[0] for ids in rows["input_ids"]] == ["Hear: ", "Hear: tide"]


@pytest.mark.parametrize(
    "options", [{"train_on": "user"}, {"tools": [tool("tide")]}, {"template_options": {"tokenize": False}}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tl.from_iterable([]).tokenize_chat(SMOL, **options)


def test_the_key_follows_the_template_and_every_option(tmp_path):
    reference(SMOL).save_pretrained(tmp_path)
    before = TokenizeChat(tmp_path).key()
    assert TokenizeChat(tmp_path).key() == before
    (tmp_path / "chat_template.jinja").write_text(template("{{ m.content }}"))
    assert TokenizeChat(tmp_path).key() != before
    options = {"chat_template": "x", "tools": None, "train_on": "all", "add_generation_prompt": True}
    for name, value in (options | {"template_options": {"a": 1}}).items():
        assert chat_stage(**{name: value}).key() != chat_stage().key()
