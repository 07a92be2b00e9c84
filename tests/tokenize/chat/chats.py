"""Conversations, templates and readers of masks, shared by the tests."""

import functools
import importlib.util
import re
from itertools import groupby
from pathlib import Path

from tests.tokenize.tokenizers_under_test import SMOL, load, run
from torch_loaders.core.counts import Counts
from torch_loaders.tokenize.chat import TokenizeChat

TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text()


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def chat(*turns, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(turns)]


def call(name, arguments, **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def tool(name, **properties):
    typed = {key: {"type": kind, "description": f"The {key}."} for key, kind in properties.items()}
    parameters = {"type": "object", "properties": typed, "required": list(typed)}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def template(turn, prompt="<|im_start|>assistant\n", end="", messages="messages"):
    loop = "{% for m in " + messages + " %}{{ '<|im_start|>' + m.role + '\n' }}" + turn + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}{{ '" + prompt + "' }}{% else %}" + end + "{% endif %}"


@functools.cache
def tagged_tokenizer():
    """SmolLM2's, with a token for each tag of TRL's templates, as their own tokenizers have."""
    text = "".join(path.read_text() for path in TRL_TEMPLATES.glob("*.jinja"))
    tokenizer = load(SMOL)
    tokenizer.add_tokens(sorted(set(re.findall(r"<[/|｜]?[\w▁]+[|｜]?>|\[/?[A-Z_]{4,}\]", text))))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    return tokenizer


@functools.cache
def _stage(tagged):
    stage = TokenizeChat(tagged_tokenizer() if tagged else SMOL)
    stage.prepare()
    return stage


def chat_stage(tagged=False, **attributes):
    """A step with counts of its own. Its tokenizer is loaded once."""
    return _stage(tagged).replaced(counts=Counts(), **attributes)


def trained_runs(decode, ids, mask):
    """The text of each run of tokens that carries loss."""
    pairs = zip(ids, mask, strict=True)
    return [decode([id for id, _ in part]) for counted, part in groupby(pairs, lambda pair: pair[1]) if counted]


def answers(stage, messages, **columns):
    result = run(stage, messages=[messages], **{name: [value] for name, value in columns.items()})
    return trained_runs(stage.decode, result["input_ids"][0], result["loss_mask"][0])
