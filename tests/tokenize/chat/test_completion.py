"""Completions, Alpaca rows and preference pairs, against what TRL's trainers prepare."""

import functools
from types import SimpleNamespace

import pytest

import torch_loaders as tl
from tests.support import items
from tests.tokenize.chat.chats import assistant, call, chat, system, template, tool, trained_runs, trl_template, user
from tests.tokenize.tokenizers_under_test import GPT2, SMOL, T5, load, reference, run
from torch_loaders.core.errors import RowError
from torch_loaders.tokenize.chat import TokenizeAlpaca, TokenizeCompletion, TokenizePreference

pytestmark = pytest.mark.filterwarnings("ignore:tokenize_")

TEXTS = [
    ("The sky is", " blue.", " green."),
    ("The sky is ", "blue.", "?"),  # the space joins one answer and not the other
    ("Un", "done<|im_end|>", "do</s>"),
    ("", "Oui 🙂", "Non"),
    ("Nothing:", "", " "),
]
CHATS = [
    ([user("Sky?")], [assistant("Blue.")], [assistant("Green.")]),
    ([system("Be brief."), *chat("a", "b", "c")], [assistant("\nd")], [assistant("<think>\nhm\n</think>\n\ne")]),
    ([user("Sky?")], chat("Blue.", "Sure?", "Yes.", first="assistant"), [assistant("")]),
]
CALLS = [
    (
        [user("Tide?")],
        [assistant("", tool_calls=[call("tide", {"port": "Hull"})])],
        [assistant("No.", tool_calls=[call("tide", {"port": "Rye"})])],
    )
]
CASES = {
    "text": (SMOL, None, TEXTS),
    "text with special tokens": (T5, None, TEXTS),
    "messages": (SMOL, None, CHATS),
    "a prompt that opens a thought": (SMOL, "qwen3_thinking_2507", CHATS),
    "tools": (SMOL, "qwen2_5", CALLS),
}


@functools.cache
def loaded(kind, name):
    names = {TokenizeCompletion: ["prompt", "completion"], TokenizePreference: ["prompt", "chosen", "rejected"]}
    return kind(name, *names.get(kind, []))


def stage_of(kind, name=SMOL, **attributes):
    return loaded(kind, name).replaced(counts=loaded(kind, name).counts.apart(), **attributes)


def prepared(kind, rows, name, text, max_length=None):
    """What the trainer's own preparation makes of the rows. It needs no model."""
    import datasets
    import trl

    tokenizer = load(name, chat_template=text) if text else reference(name)
    trainer = SimpleNamespace(_tokenizer=tokenizer, chat_template=None, completion_only_loss=True)
    options = {"dataset_num_proc": None, "dataset_text_field": "text", "truncation_mode": "keep_start"}
    options = SimpleNamespace(**options, max_length=max_length, assistant_only_loss=False, shuffle_dataset=False)
    arguments = [False, None, "train"] if kind == "SFTTrainer" else ["train"]
    return list(
        getattr(trl, kind)._prepare_dataset(trainer, datasets.Dataset.from_list(rows), tokenizer, options, *arguments)
    )


def ours(stage, rows):
    return run(stage, **{name: [row[name] for row in rows] for name in rows[0]})


def case(name, columns):
    tokenizer, text, triples = CASES[name]
    extra = {"tools": [tool("tide", port="string")]} if name == "tools" else {}
    return tokenizer, text and trl_template(text), [columns(*triple) | extra for triple in triples]


@pytest.mark.parametrize("name", CASES)
def test_completions_are_those_of_sft_trainer(name):
    tokenizer, text, rows = case(name, lambda prompt, chosen, _: {"prompt": prompt, "completion": chosen})
    expected = prepared("SFTTrainer", rows, tokenizer, text)
    assert ours(stage_of(TokenizeCompletion, tokenizer, chat_template=text), rows) == {
        "input_ids": [row["input_ids"] for row in expected],
        "loss_mask": [[int(label != -100) for label in row["labels"]] for row in expected],
    }


@pytest.mark.parametrize("is_implicit", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_pairs_are_those_of_dpo_trainer(name, is_implicit):
    def columns(prompt, chosen, rejected):
        implicit = {"chosen": prompt + chosen, "rejected": prompt + rejected}
        return implicit if is_implicit else {"prompt": prompt, "chosen": chosen, "rejected": rejected}

    tokenizer, text, rows = case(name, columns)
    expected, found = (
        prepared("DPOTrainer", rows, tokenizer, text),
        ours(stage_of(TokenizePreference, tokenizer, chat_template=text), rows),
    )
    for side in ("chosen", "rejected"):
        assert found[f"{side}_input_ids"] == [row["prompt_ids"] + row[f"{side}_ids"] for row in expected]
        assert found[f"{side}_loss_mask"] == [
            [0] * len(row["prompt_ids"]) + [1] * len(row[f"{side}_ids"]) for row in expected
        ]


def trained(stage, prefix="", **row):
    found = ours(stage, [row])
    return trained_runs(stage.decode, found[f"{prefix}input_ids"][0], found[f"{prefix}loss_mask"][0])


def test_a_prompt_that_the_template_rewrites_is_not_trained():
    text = template("{{ 'Last: ' if loop.last and m.role == 'user' }}{{ m.content }}<|im_end|>")
    stage = stage_of(TokenizeCompletion, chat_template=text)
    assert trained(stage, prompt=[user("Sky?")], completion=[assistant("Blue.")]) == ["Blue.<|im_end|>"]


def test_an_answer_of_weight_zero_in_a_completion_is_not_trained():
    completion = [assistant("Red.", weight=0), user("No."), assistant("Blue.")]
    (said,) = trained(stage_of(TokenizeCompletion), prompt="Sky?", completion=completion)
    assert "Red" not in said and said.endswith("Blue.<|im_end|>\n")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Sky?", "chosen": chat("Sky?", "Blue."), "rejected": chat("Sky?", "Red.")},
        {"prompt": [user("Sky?")], "chosen": chat("Sky?", "Blue."), "rejected": chat("Sky?", "Red.")},
        {"prompt": [user("Sky?")], "chosen": "Blue.", "rejected": "Red."},
        {"prompt": "Sky?", "chosen": [assistant("Blue.")], "rejected": [assistant("Red.")]},
        {
            "conversations": [{"from": "human", "value": "Sky?"}],
            "chosen": {"from": "gpt", "value": "Blue."},
            "rejected": {"from": "gpt", "value": "Red."},
        },
    ],
)
def test_a_pair_in_any_layout(row):
    stage, usual = stage_of(TokenizePreference), {"chosen": chat("Sky?", "Blue."), "rejected": chat("Sky?", "Red.")}
    assert ours(stage, [row]) == ours(stage, [usual])
    assert trained(stage, "rejected_", **row) == ["Red.<|im_end|>\n"]


def test_text_and_messages_may_be_neighbours():
    stage = stage_of(TokenizeCompletion)
    rows = [{"prompt": "a", "completion": " b"}, {"prompt": [user("a")], "completion": [assistant("b")]}]
    assert ours(stage, rows)["input_ids"] == [ours(stage, [row])["input_ids"][0] for row in rows]


def test_pairs_are_two_groups_that_are_cut_counted_and_kept():
    rows = [
        {"prompt": "a b c", "chosen": " d", "rejected": " d e f g", "id": 0},
        {"prompt": "a " * 9, "chosen": "b", "rejected": "c", "id": 1},
    ]
    pipe = tl.from_iterable(rows).tokenize_preference(GPT2, max_length=6, keep="id").cache()
    (batch,) = items(pipe.batch(2, pad="longest").with_labels())
    assert batch["chosen_loss_mask"] == [[0, 0, 0, 1, 1, 0], [0] * 6] and batch["id"] == [0, 1]
    assert [label != -100 for label in batch["rejected_labels"][0]] == [False] * 3 + [True] * 3
    assert batch["chosen_attention_mask"][0] == [1] * 5 + [0] and batch["rejected_attention_mask"][0] == [1] * 6
    assert pipe.counts == {"truncated_rows": 2, "rows_without_loss": 1}


def test_an_eos_that_the_tokenizer_adds_again_is_counted():
    stage = stage_of(TokenizeCompletion, T5)
    assert trained(stage, prompt="a", completion=" b")[0].endswith("</s></s>")
    assert stage.counts == {"doubled_eos": 1}


def test_alpaca_rows_go_through_the_chat_template():
    row = {"instruction": "Add.", "input": "1 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Hello"]]}
    messages = [system("Be brief."), *chat("Hi", "Hello", "Add.\n1 2", "3")]
    bare = dict.fromkeys(row) | {"instruction": "Add.", "output": "3"}
    expected = reference(SMOL).apply_chat_template([messages, chat("Add.", "3")])["input_ids"]
    assert ours(stage_of(TokenizeAlpaca), [row, bare])["input_ids"] == expected
    assert trained(stage_of(TokenizeAlpaca), **row) == ["3<|im_end|>\n"]


def test_alpaca_rows_without_a_template_get_alpacas_prompt():
    stage, row = stage_of(TokenizeAlpaca, GPT2), {"instruction": "Add.", "input": "1 2", "output": "3"}
    ending = "request.\n\n### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n3<|endoftext|>"
    assert stage.decode(ours(stage, [row])["input_ids"][0]).endswith(ending)
    assert trained(stage, **row) == ["3<|endoftext|>"]


@pytest.mark.parametrize(
    ("kind", "row", "cause"),
    [
        (TokenizeCompletion, {"prompt": "a"}, "no column 'completion'"),
        (
            TokenizeCompletion,
            {"prompt": "a", "completion": None},
            "'completion' must hold text or messages, found null",
        ),
        (TokenizeCompletion, {"prompt": "a", "completion": [{"role": "oracle", "content": "b"}]}, "unknown role"),
        (TokenizeAlpaca, {"instruction": "a", "output": None}, "'output' must hold text"),
        (TokenizeAlpaca, {"instruction": "a", "output": "b", "history": ["c"]}, "'history' must hold pairs"),
        (TokenizePreference, {"chosen": [assistant("a")], "rejected": [assistant("b")]}, "no column 'prompt'"),
    ],
)
def test_a_bad_row_is_named(kind, row, cause):
    with pytest.raises(RowError, match=cause):
        ours(stage_of(kind), [row])


@pytest.mark.parametrize(
    ("row", "counted"),
    [
        ({"chosen": "Good", "rejected": "Bad"}, True),
        ({"question": "Why?", "chosen": "I think so", "rejected": "I think not"}, True),
        ({"prompt": None, "chosen": "I think so", "rejected": "I think not"}, True),
        ({"question": "Why?", "chosen": "Why? So", "rejected": "Why? Not so"}, False),
        ({"prompt": "Why?", "chosen": "Good", "rejected": "Bad"}, False),
    ],
)
def test_a_pair_without_its_question_is_counted(row, counted):
    pipe = tl.from_iterable([row]).tokenize_preference(GPT2)
    assert len(list(pipe)) == 1 and pipe.counts == ({"rows_without_prompt": 1} if counted else {})
