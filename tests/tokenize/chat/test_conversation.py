from itertools import groupby

import pytest

from tests.tokenize.tokenizers_under_test import GPT2, SMOL, reference, run
from torch_loaders.core.errors import RowError
from torch_loaders.tokenize.chat import TokenizeChat


def chat(*turns, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(turns)]


CHATS = [
    chat("Hi", "Hi", "Say 🙂 or assistant\n", "🙂 日本語", "Thanks"),
    [{"role": "system", "content": "Be brief."}, *chat("1+1?", "2")],
    chat("Anyone?"),
    chat("Welcome!", "Hello", "", first="assistant"),
]


@pytest.fixture(scope="module")
def stage():
    stage = TokenizeChat(SMOL)
    stage.prepare()
    return stage


def answers(stage, messages):
    """The text of each run of tokens that carries loss."""
    result = run(stage, messages=[messages])
    pairs = zip(result["input_ids"][0], result["loss_mask"][0], strict=True)
    return [stage.decode([id for id, _ in part]) for counted, part in groupby(pairs, lambda pair: pair[1]) if counted]


def template(turn, prompt="<|im_start|>assistant\n", end="", messages="messages"):
    loop = "{% for m in " + messages + " %}{{ '<|im_start|>' + m.role + '\n' }}" + turn + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}{{ '" + prompt + "' }}{% else %}" + end + "{% endif %}"


def test_ids_are_the_templates_and_loss_lies_on_answers_alone(stage):
    expected = [reference(SMOL).apply_chat_template(messages)["input_ids"] for messages in CHATS]
    assert run(stage, messages=CHATS)["input_ids"] == expected
    for messages in CHATS:
        said = [message["content"] + "<|im_end|>\n" for message in messages if message["role"] == "assistant"]
        assert answers(stage, messages) == said


def test_truncation_cuts_ids_and_mask_alike(stage):
    whole, cut = (run(stage.replaced(max_length=length), messages=CHATS) for length in (None, 36))
    assert cut == {name: [row[:36] for row in rows] for name, rows in whole.items()}


def test_generation_markers_decide_where_a_template_has_them(stage):
    turn = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}?{% endif %}!"
    assert answers(stage.replaced(chat_template=template(turn)), chat("a", "one", "b", "two")) == ["one", "two"]


def test_templates_that_treat_the_last_turn_specially(stage):
    closed = stage.replaced(chat_template=template("{{ m.content }}<|im_end|>", end="<|endoftext|>"))
    assert answers(closed, chat("a", "one", "b", "two")) == ["one<|im_end|>", "two<|im_end|><|endoftext|>"]
    turn = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>"
    forgetful = stage.replaced(chat_template=template(turn))
    assert answers(forgetful, chat("a", "hm</think>one", "b", "so</think>two")) == [
        "one<|im_end|>",
        "so</think>two<|im_end|>",
    ]


@pytest.mark.parametrize(
    "text",
    [
        template("{{ m.content }}", messages="messages|reverse"),
        template("{{ m.content if m.role == 'user' }}"),
        template("{{ m.content }}", prompt="Answer:"),
    ],
)
def test_a_template_whose_turns_cannot_be_found_is_an_error(stage, text):
    with pytest.raises(RowError, match=r"cannot tell where .* message 1.*generation") as error:
        run(stage.replaced(chat_template=text), messages=[chat("alone"), chat("question", "reply")])
    assert error.value.index == 1


@pytest.mark.parametrize("value", [None, "text", [], [{"from": "human"}], [{"role": "user", "content": None}]])
def test_a_bad_conversation_is_named(stage, value):
    with pytest.raises(RowError, match=r"must hold a list of messages|template failed") as error:
        run(stage, messages=[CHATS[0], value])
    assert error.value.index == 1


def test_lone_surrogates_are_replaced(stage):
    assert answers(stage, chat("a", "b\ud800")) == ["b\ufffd<|im_end|>\n"]


def test_a_tokenizer_without_a_template_says_what_to_pass():
    with pytest.raises(ValueError, match="no chat template: pass one as chat_template"):
        TokenizeChat(reference(GPT2)).prepare()


def test_a_tokenizer_without_offsets():
    from transformers import ByT5Tokenizer

    stage = TokenizeChat(ByT5Tokenizer(), chat_template=template("{{ m.content }}."))
    assert answers(stage, chat("a", "né", "b", "two")) == ["né.", "two."]


def test_the_key_follows_the_template(stage, tmp_path):
    reference(SMOL).save_pretrained(tmp_path)
    before = TokenizeChat(tmp_path).key()
    assert TokenizeChat(tmp_path).key() == before
    (tmp_path / "chat_template.jinja").write_text(template("{{ m.content }}"))
    assert TokenizeChat(tmp_path).key() != before
    assert stage.replaced(chat_template="x").key() != stage.key()
