"""Every template that TRL ships, against an independent reader of each family's format.

The reader sees only the text that transformers renders, and knows nothing of prompts, probes or marks.
"""

import json
import re

import pytest

from tests.tokenize.chat.chats import (
    TRL_TEMPLATES,
    assistant,
    call,
    chat,
    chat_stage,
    system,
    tagged_tokenizer,
    tool,
    trl_template,
    user,
)
from tests.tokenize.tokenizers_under_test import run
from torch_loaders.core.errors import RowError

pytestmark = pytest.mark.filterwarnings("ignore:tokenize_chat")

NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja"))
TOOLS = [tool("tide_height", port="string"), tool("moon_phase", day="integer")]
TIDE = call("tide_height", {"port": "Århus"}, id="call00001")
MOON = call("moon_phase", {"day": 7}, id="call00002")


def result(text, of):
    return {"role": "tool", "name": of["function"]["name"], "tool_call_id": of["id"], "content": text}


CONVERSATIONS = {
    "single": chat("Is it late?", "Nearly ten."),
    "multi": chat("Is it late?", "Nearly ten.", "Truly?", "Nearly ten.", 'Say "é"\nor 日本語', 'Fine: "é"\n日本語 🙂'),
    "system": [system("Be brief."), *chat("Is it late?", "Nearly ten.", "Truly?", "It is.")],
    "echo": chat("user", "assistant", "assistant", "user", "Open?"),
    "spaced": chat(" Is it late?\n", "\n Nearly ten. \n", "Truly? ", " It is.\n"),
    "blank": chat("Is it late?", "", "Truly?", " \n", "Well?", "It is."),
    "reasoning": [
        *(user("Is it late?"), assistant("Nearly ten.", reasoning_content="Dusk fell.")),
        *(user("Truly?"), assistant("It is.", reasoning_content="Bells rang.")),
    ],
    "inline reasoning": chat("Late?", "<think>\nDusk fell.\n</think>\n\nTen.", "Truly?", "<think>Bells.</think>It is."),
    "tool": [
        *(user("High water?"), assistant("", tool_calls=[TIDE]), result('Gauge "2.0"', TIDE)),
        *(assistant("Two metres."), user("Truly?"), assistant("It is.")),
    ],
    "parallel": [
        *(system("Be brief."), user("High water?"), assistant("", tool_calls=[TIDE, MOON])),
        *(result("Gauge 2.0", TIDE), result("Waxing", MOON), assistant("Two metres.")),
    ],
    "call after call": [
        *(user("High water?"), assistant("One moment.", tool_calls=[TIDE]), result("Gauge 2.0", TIDE)),
        assistant("", tool_calls=[MOON]),
    ],
}

# For each family: what an answer follows, and what ends it.
FORMATS = [
    (r"<\|im_start\|>assistant(?:\n|<\|im_sep\|>)", r"<\|im_end\|>|</s>"),
    (r"<\|CHATBOT_TOKEN\|>(?:<\|START_RESPONSE\|>)?", r"<\|END_OF_TURN_TOKEN\|>"),
    (r"<｜Assistant｜>|<｜tool▁outputs?▁end｜>(?!\s*<｜tool▁output)", "<｜end▁of▁sentence｜>"),
    (r"<start_of_turn>model\n", "<end_of_turn>"),
    (
        r"<\|turn>model\n|<tool_response\|>(?!<\|t(?:ool_response|urn)>)|(?<=<turn\|>\n)(?=<\|tool_call>)",
        r"<turn\|>|<\|tool_response>|(?=<\|turn>model)|$",
    ),
    (r"<\|assistant\|>", r"<\|end\|>(?:\n?</s>)?|<\|user\|>|<\|observation\|>|$"),
    (r"<\|start\|>assistant", r"<\|(?:end|return|call|eot)\|>(?!<\|start\|>assistant)"),
    (r"Assistant:", "<end_of_utterance>"),
    (r"<\|message_model\|>", r"<\|content_model_end_sampling\|>"),
    (r"<assistant>", "</assistant>"),
    (r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n", r"<\|eo[tm]_id\|>"),
    (r"\[/INST\](?!\s*\[INST\])|\[/TOOL_RESULTS\](?!\[TOOL_RESULTS\])", "</s>"),
]
# Either is right for white space around an answer, and for the part of a thought's frame that a prompt may hold.
_FRAME = r"(?:\s|</?think>|<\|channel>thought|<channel\|>)*"


def judged(text, has_markers):
    """For each character: 1 if it must be trained, 0 if it must not, and None if either is right."""
    opening, ending = next(pair for pair in FORMATS if re.search(pair[0], text))
    verdicts = [0] * len(text)
    for turn in re.finditer(rf"({opening})({_FRAME})(.*?(?:{ending}))(\s*)", text, re.DOTALL):
        for group, verdict in ((2, None), (3, 1), (4, None)):
            verdicts[turn.start(group) : turn.end(group)] = [verdict] * len(turn[group])
        if has_markers:  # some enclose the header
            verdicts[turn.start(1) : turn.end(1)] = [None] * len(turn[1])
    return verdicts


def as_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def with_json_arguments(message):
    calls = [each | {"function": dict(each["function"])} for each in message.get("tool_calls", ())]
    for each in calls:
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"], ensure_ascii=False)
    return message | {"tool_calls": calls} if calls else message


def says(text, message):
    words = message["content"].rpartition("</think>")[2].strip()
    return words in text or json.dumps(words, ensure_ascii=False)[1:-1] in text


def accepted(template, messages, tools):
    """The messages in the first form that transformers renders whole, and their text; failing that, in any it takes."""
    found = []
    for form in (dict, with_json_arguments, as_parts):
        try:
            given = list(map(form, messages))
            text = tagged_tokenizer().apply_chat_template(given, tools, chat_template=template, tokenize=False)
        except Exception:
            continue
        if "'type': 'text'" not in text:
            found.append((given, text, all(says(text, message) for message in messages)))
            if found[-1][2]:
                return found[-1]
    return found[0] if found else None


def check(stage, name, messages):
    """Returns whether the conversation gave a row."""
    stage.counts.clear()
    template, tools = stage.chat_template, TOOLS if any("tool_calls" in each for each in messages) else None
    if (reference := accepted(template, messages, tools)) is None:
        with pytest.raises(RowError, match="chat template"):
            run(stage, messages=[messages], tools=[tools])
        return False
    given, text, is_whole = reference
    try:
        row = run(stage, messages=[messages], tools=[tools])
    except RowError as error:
        assert not is_whole and "lost or changed" in str(error), name
        return False
    lost = [message for message in messages if not says(text, message)]
    assert all(each["role"] == "system" and stage.counts["rows_with_unrendered_system"] for each in lost), name
    (ids,), (mask,) = row["input_ids"], row["loss_mask"]
    has_markers = bool(re.search(r"{%-? *generation", template))
    options = {"return_assistant_tokens_mask": has_markers, "tokenizer_kwargs": {"return_offsets_mapping": True}}
    expected = tagged_tokenizer().apply_chat_template(given, tools, chat_template=template, **options)
    assert ids == expected["input_ids"], name
    assert mask == expected.get("assistant_masks", mask), name
    if stage.counts["rows_with_unmarked_answers"]:  # the markers of a template for models that do not reason
        assert "reasoning" in name
        return True
    verdicts = judged(text, has_markers)
    hollow = "tool_calls" in str(messages) and "Århus" not in text and "\\u00c5" not in text and not has_markers
    for (start, stop), trained in zip(expected["offset_mapping"], mask, strict=True):
        if 1 in verdicts[start:stop]:
            assert trained or (hollow and not re.search(r"^ ?\w", text[start:stop])), (name, text[:stop][-90:])
        elif None not in verdicts[start:stop]:
            assert not trained, (name, text[:stop][-90:])
    assert not hollow or stage.counts["rows_with_unrendered_calls"], name
    return True


@pytest.mark.parametrize("name", NAMES)
def test_ids_are_those_of_transformers_and_the_answers_alone_are_trained(name):
    stage = chat_stage(tagged=True, chat_template=trl_template(name))
    kinds = ("single", "multi", "system", "tool") if name.endswith("_training") else CONVERSATIONS  # markers decide
    assert {"single", "multi"} <= {kind for kind in kinds if check(stage, kind, CONVERSATIONS[kind])}
