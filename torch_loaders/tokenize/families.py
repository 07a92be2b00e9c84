"""When tokenizer.json can be used without transformers, whose import takes seconds.

transformers 5 takes only the vocabulary from that file, and builds the other steps from the tokenizer's class and
tokenizer_config.json. The file is used directly where its steps are the ones that a known class would build. Anything
unknown means no.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from .definition import Definition, added_tokens
from .files import ADDED_TOKENS, CONFIG, MODEL_CONFIG, SPECIAL_TOKENS, Files
from .objects import transformers_version

Json = Mapping[str, Any]

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("content", "lstrip", "rstrip", "single_word", "normalized", "special")
# Settings that are handled below, or that have no bearing on the ids of an unpadded text.
_KNOWN_SETTINGS = {*_ROLES, *_TOKEN_LISTS} | set(
    """add_prefix_space added_tokens_decoder backend chat_template clean_up_tokenization_spaces do_basic_tokenize
    do_lower_case errors extra_ids is_local local_files_only max_len max_length model_input_names model_max_length
    name_or_path never_split pad_to_multiple_of pad_token_type_id padding_side special_tokens_map_file stride
    strip_accents tokenize_chinese_chars tokenizer_class trim_offsets truncation_side truncation_strategy
    vocab_size""".split()  # noqa: SIM905
)


def _matches(step: Json | None, **expected: Any) -> bool:
    """Whether `step` has these values. A tuple lists the values allowed, with None for a missing one."""
    return step is not None and all(
        step.get(key) in (value if isinstance(value, tuple) else (value,)) for key, value in expected.items()
    )


def _template(spec: Json) -> Any:
    """What the post-processor makes of one text and of a pair: "A", "B" and ids, each with its type id."""
    step = spec.get("post_processor") or {}
    if step.get("type") == "RobertaProcessing":
        start, end = step["cls"][1], step["sep"][1]
        return _untyped([start, "A", end], [start, "A", end, end, "B", end])
    if step.get("type") != "TemplateProcessing":
        return None
    ids = {name: token["ids"] for name, token in step["special_tokens"].items()} | {"A": ["A"], "B": ["B"]}
    pieces = ([piece for entry in step[form] for piece in entry.values()] for form in ("single", "pair"))
    return tuple([(id, piece["type_id"]) for piece in form for id in ids[piece["id"]]] for form in pieces)


def _untyped(*forms: list[Any]) -> Any:
    return tuple([(piece, 0) for piece in form] for form in forms)


def _is_gpt2(spec: Json, config: Json, ids: Json) -> bool:
    prefix_space = bool(config.get("add_prefix_space"))
    return (
        spec.get("normalizer") is None
        and _matches(spec["pre_tokenizer"], type="ByteLevel", add_prefix_space=prefix_space, use_regex=(True, None))
        and "merges" in spec["model"]
        and _matches(spec["model"], type=("BPE", None), dropout=None, unk_token=None, ignore_merges=(False, None))
        and _matches(spec["model"], continuing_subword_prefix=("", None), end_of_word_suffix=("", None))
        and _matches(spec["model"], byte_fallback=(False, None))
    )


def _has_roberta_template(spec: Json, start: int, end: int) -> bool:
    return _template(spec) == _untyped([start, "A", end], [start, "A", end, end, "B", end])


def _is_roberta(spec: Json, config: Json, ids: Json) -> bool:
    return _is_gpt2(spec, config, ids) and _has_roberta_template(spec, ids["cls_token"], ids["sep_token"])


def _is_bert(spec: Json, config: Json, ids: Json) -> bool:
    single = [(ids["cls_token"], 0), ("A", 0), (ids["sep_token"], 0)]
    return (
        _matches(
            spec["normalizer"],
            type="BertNormalizer",
            clean_text=True,
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
        and _matches(spec["pre_tokenizer"], type="BertPreTokenizer")
        and _matches(spec["model"], type=("WordPiece", None), continuing_subword_prefix="##")
        and spec["model"]["max_input_chars_per_word"] == 100
        and spec["model"]["vocab"][spec["model"]["unk_token"]] == ids["unk_token"]
        and _template(spec) == (single, [*single, ("B", 1), (ids["sep_token"], 1)])
    )


def _is_sentencepiece(spec: Json, config: Json, unk_id: int) -> bool:
    whitespace, metaspace = spec["pre_tokenizer"]["pretokenizers"]
    return (
        config.get("add_prefix_space", True) is True
        and _matches(spec["normalizer"], type="Precompiled")
        and _matches(whitespace, type="WhitespaceSplit")
        and _matches(metaspace, type="Metaspace", replacement="▁", split=(True, None))
        and _matches(metaspace, prepend_scheme=("always", None), add_prefix_space=(True, None))
        and _matches(spec["model"], type=("Unigram", None), unk_id=unk_id, byte_fallback=(False, None))
    )


def _is_t5(spec: Json, config: Json, ids: Json) -> bool:
    end = ids["eos_token"]
    added = added_tokens(spec)
    return (
        _is_sentencepiece(spec, config, unk_id=2)
        and _template(spec) == _untyped(["A", end], ["A", end, "B", end])
        and all(f"<extra_id_{number}>" in added for number in range(config.get("extra_ids", 100)))
    )


def _is_xlm_roberta(spec: Json, config: Json, ids: Json) -> bool:
    return _is_sentencepiece(spec, config, unk_id=3) and _has_roberta_template(spec, ids["bos_token"], ids["eos_token"])


def _is_used_as_saved(spec: Json, config: Json, ids: Json) -> bool:
    return not config.get("add_prefix_space") and spec.get("post_processor") is not None


@dataclasses.dataclass(frozen=True)
class _Family:
    classes: tuple[str, ...]
    model_types: tuple[str, ...]  # the models for which AutoTokenizer picks these classes
    builds: Callable[[Json, Json, Json], bool]
    tokens: Mapping[str, str]  # the class's default special tokens
    has_type_ids: bool = False


def _tokens(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_GPT2 = _tokens(bos="<|endoftext|>", eos="<|endoftext|>", unk="<|endoftext|>")
_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA = _tokens(bos="<s>", eos="</s>", sep="</s>", cls="<s>", unk="<unk>", pad="<pad>", mask="<mask>")
_FAMILIES = (
    _Family(("GPT2Tokenizer",), ("gpt2", "gpt_neo", "gptj"), _is_gpt2, _GPT2),
    _Family(("RobertaTokenizer",), ("roberta", "bart"), _is_roberta, _ROBERTA),
    _Family(("BertTokenizer",), ("bert", "distilbert", "electra"), _is_bert, _BERT, has_type_ids=True),
    _Family(("T5Tokenizer",), ("t5",), _is_t5, _tokens(eos="</s>", unk="<unk>", pad="<pad>")),
    _Family(("XLMRobertaTokenizer",), ("xlm-roberta",), _is_xlm_roberta, _ROBERTA),
    _Family(("PreTrainedTokenizer", "TokenizersBackend"), (), _is_used_as_saved, {}),
)


def _family(files: Files) -> _Family | None:
    model = files.settings[MODEL_CONFIG]
    declared = (files.settings[CONFIG].get("tokenizer_class") or model["tokenizer_class"] or "").removesuffix("Fast")
    for family in _FAMILIES:
        if declared in family.classes and model["model_type"] in (None, "llama", *family.model_types):
            return family
        if not declared and model["model_type"] in family.model_types:
            return family
    return None


def settings_of(files: Files) -> dict[str, Any]:
    """tokenizer_config.json, with the older file of special tokens where transformers still reads it."""
    config = files.settings[CONFIG]
    return config if "added_tokens_decoder" in config else config | files.settings[SPECIAL_TOKENS]


def content_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _added_tokens_agree(files: Files, spec: Json, tokens: list[str]) -> bool:
    """Whether transformers would end up with just the file's added tokens, under the file's ids."""
    added = {token["id"]: token for token in spec["added_tokens"]}
    new = sorted(id for id, token in added.items() if tokens[id : id + 1] != [token["content"]])
    vocabulary = spec["model"]["vocab"]
    listed = {int(id): token for id, token in files.settings[CONFIG].get("added_tokens_decoder", added).items()}
    return (
        (isinstance(vocabulary, list) or vocabulary[tokens[-1]] == len(tokens) - 1)
        and new == list(range(len(tokens), len(tokens) + len(new)))
        and {added[id]["content"] for id in new}.isdisjoint(tokens)
        and listed.keys() == added.keys()
        and all(listed[id][flag] == added[id][flag] for id in added for flag in _FLAGS)
        and all(added[id]["content"] == token for token, id in files.settings[ADDED_TOKENS].items())
    )


def read_directly(files: Files, spec: Json, tokens: list[str]) -> Definition | None:
    """The definition that transformers would arrive at, if that is certain."""
    try:
        return _read_directly(files, spec, tokens)
    except (AttributeError, LookupError, TypeError, ValueError):  # a file of another shape, or a token it lacks
        return None


def _read_directly(files: Files, spec: Json, tokens: list[str]) -> Definition | None:
    family, config = _family(files), settings_of(files)
    if family is None or not files.whole or not _added_tokens_agree(files, spec, tokens):
        return None
    switches = ("add_bos_token", "add_eos_token", "split_special_tokens")
    if any(key not in _KNOWN_SETTINGS and (value or key not in switches) for key, value in config.items()):
        return None
    padding = {"pad_token": spec["padding"]["pad_token"]} if spec.get("padding") and not family.tokens else {}
    named = {role: content_of({**family.tokens, **padding, **config}.get(role)) for role in _ROLES}
    added = added_tokens(spec)
    ids = {role: added[token] for role, token in named.items() if token is not None}
    lists = [config.get(key) or [] for key in _TOKEN_LISTS]
    if not all(isinstance(extra, list) and set(map(content_of, extra)) <= added.keys() for extra in lists):
        return None
    if not family.builds(spec, config, ids):
        return None
    side = config.get("truncation_side") or (spec.get("truncation") or {}).get("direction", "right")
    inputs = config.get("model_input_names")
    has_type_ids = family.has_type_ids if inputs is None else "token_type_ids" in inputs
    # transformers 5 hands a class's Unigram scores over as Python floats; earlier ones leave them to `tokenizers`.
    rebuilt = bool(family.tokens) and isinstance(spec["model"]["vocab"], list)
    return Definition(
        files.json,
        ids.get("eos_token"),
        ids.get("pad_token"),
        truncates_left=side.lower() == "left",
        has_type_ids=has_type_ids,
        exact_scores=rebuilt and not (transformers_version() or "").startswith("4."),
    )
