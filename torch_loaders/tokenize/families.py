"""When tokenizer.json can be used without transformers, whose import takes seconds.

transformers 5 takes only the vocabulary from that file, and builds the other steps from the tokenizer's class and
tokenizer_config.json. The file is used directly where its steps are the ones that a known class would build. Anything
unknown means no.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..core.errors import DataError
from .definition import Definition, Vocabulary, check_understood, is_transformers_4
from .files import ADDED_TOKENS, CONFIG, MODEL_CONFIG, SPECIAL_TOKENS, TOKENIZER, Files, parse

Json = Mapping[str, Any]

_SPECIAL = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("content", "lstrip", "rstrip", "single_word", "normalized", "special")
# Settings that are handled below, or that have no bearing on the ids of an unpadded text.
_KNOWN_SETTINGS = {*(f"{name}_token" for name in _SPECIAL), *_TOKEN_LISTS} | set(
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
        return _roberta_template(step["cls"][1], step["sep"][1])
    if step.get("type") != "TemplateProcessing":
        return None
    ids = {name: token["ids"] for name, token in step["special_tokens"].items()} | {"A": ["A"], "B": ["B"]}
    forms = ([slot for entry in step[form] for slot in entry.values()] for form in ("single", "pair"))
    return tuple([(id, slot["type_id"]) for slot in form for id in ids[slot["id"]]] for form in forms)


def _untyped(*forms: list[Any]) -> Any:
    return tuple([(slot, 0) for slot in form] for form in forms)


def _roberta_template(start: int, end: int) -> Any:
    return _untyped([start, "A", end], [start, "A", end, end, "B", end])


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


def _is_roberta(spec: Json, config: Json, ids: Json) -> bool:
    return _is_gpt2(spec, config, ids) and _template(spec) == _roberta_template(ids["cls"], ids["sep"])


def _is_bert(spec: Json, config: Json, ids: Json) -> bool:
    single = [(ids["cls"], 0), ("A", 0), (ids["sep"], 0)]
    return (
        _matches(spec["normalizer"], type="BertNormalizer", clean_text=True, strip_accents=config.get("strip_accents"))
        and _matches(spec["normalizer"], handle_chinese_chars=config.get("tokenize_chinese_chars", True))
        and _matches(spec["normalizer"], lowercase=config.get("do_lower_case", True))
        and _matches(spec["pre_tokenizer"], type="BertPreTokenizer")
        and _matches(spec["model"], type=("WordPiece", None), continuing_subword_prefix="##")
        and spec["model"]["max_input_chars_per_word"] == 100
        and spec["model"]["vocab"][spec["model"]["unk_token"]] == ids["unk"]
        and _template(spec) == (single, [*single, ("B", 1), (ids["sep"], 1)])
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
    end, added = ids["eos"], {token["content"] for token in spec["added_tokens"]}
    return (
        _is_sentencepiece(spec, config, unk_id=2)
        and _template(spec) == _untyped(["A", end], ["A", end, "B", end])
        and all(f"<extra_id_{number}>" in added for number in range(config.get("extra_ids", 100)))
    )


def _is_xlm_roberta(spec: Json, config: Json, ids: Json) -> bool:
    return _is_sentencepiece(spec, config, unk_id=3) and _template(spec) == _roberta_template(ids["bos"], ids["eos"])


def _is_used_as_saved(spec: Json, config: Json, ids: Json) -> bool:
    return not config.get("add_prefix_space") and spec.get("post_processor") is not None


class _Family(NamedTuple):
    classes: tuple[str, ...]
    model_types: tuple[str, ...]  # the models for which AutoTokenizer picks these classes
    builds: Callable[[Json, Json, Json], bool]
    tokens: Mapping[str, str]  # the class's default special tokens
    has_type_ids: bool = False


_GPT2 = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
_BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA = {"bos": "<s>", "eos": "</s>", "sep": "</s>", "cls": "<s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
_FAMILIES = (
    _Family(("GPT2Tokenizer",), ("gpt2", "gpt_neo", "gptj"), _is_gpt2, _GPT2),
    _Family(("RobertaTokenizer",), ("roberta", "bart"), _is_roberta, _ROBERTA),
    _Family(("BertTokenizer",), ("bert", "distilbert", "electra"), _is_bert, _BERT, has_type_ids=True),
    _Family(("T5Tokenizer",), ("t5",), _is_t5, {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}),
    _Family(("XLMRobertaTokenizer",), ("xlm-roberta",), _is_xlm_roberta, _ROBERTA),
    _Family(("PreTrainedTokenizer", "TokenizersBackend"), (), _is_used_as_saved, {}),
)


def _family(files: Files) -> _Family | None:
    model = files.settings[MODEL_CONFIG]
    declared = (files.settings[CONFIG].get("tokenizer_class") or model["tokenizer_class"] or "").removesuffix("Fast")
    if not declared:
        return next((family for family in _FAMILIES if model["model_type"] in family.model_types), None)
    named = (family for family in _FAMILIES if declared in family.classes)
    return next((family for family in named if model["model_type"] in (None, "llama", *family.model_types)), None)


def _content_of(token: Any) -> Any:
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


def read_facts(files: Files) -> dict[str, Any]:
    """Those of `definition`, `identity` and `pad_id` that the files tell for certain. See `TokenizerSource`."""
    if files.json is None:
        return {}
    path = files.folder / TOKENIZER if files.settings else files.folder
    spec = parse(path, files.json)
    try:
        vocabulary = Vocabulary.of(spec)
    except (AttributeError, LookupError, TypeError):
        raise DataError(f"{path} is not a tokenizer: it has no vocabulary") from None
    check_understood(spec, str(path))
    definition, config = None, files.settings.get(CONFIG, {})
    if files.is_bare:
        pad_id = (spec.get("padding") or {}).get("pad_id")
        definition = Definition(files.json, pad_id=pad_id, has_type_ids=True, exact_scores=False)
    else:
        if "added_tokens_decoder" not in config:  # only then does transformers read the older file of special tokens
            config = config | files.settings[SPECIAL_TOKENS]
        # A file of another shape, or a token that it lacks, is one more unknown.
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            definition = _definition(files, spec, config, *vocabulary)
    if definition:
        return {"definition": definition, "identity": vocabulary.digest(), "pad_id": definition.pad_id}
    added = vocabulary.added
    added |= {token["content"]: int(id) for id, token in config.get("added_tokens_decoder", {}).items()}
    pad = _content_of(config.get("pad_token", ...))
    known_pad = {"pad_id": added.get(pad)} if pad is None or pad in added else {}
    return {"identity": vocabulary.digest(), **known_pad}


def _definition(files: Files, spec: Json, config: Json, tokens: list[str], added: Json) -> Definition | None:
    """The definition that transformers would arrive at, if that is certain."""
    if not (family := _family(files)) or not files.whole or not _added_tokens_agree(files, spec, tokens):
        return None
    switches = ("add_bos_token", "add_eos_token", "split_special_tokens")
    if any(key not in _KNOWN_SETTINGS and (value or key not in switches) for key, value in config.items()):
        return None
    defaults = family.tokens or ({"pad": spec["padding"]["pad_token"]} if spec.get("padding") else {})
    named = {name: _content_of(config.get(f"{name}_token", defaults.get(name))) for name in _SPECIAL}
    ids = {name: added[token] for name, token in named.items() if token is not None}
    lists = [config.get(key) or [] for key in _TOKEN_LISTS]
    all_added = all(isinstance(extra, list) and set(map(_content_of, extra)) <= added.keys() for extra in lists)
    if not all_added or not family.builds(spec, config, ids):
        return None
    if is_transformers_4() and (spec.get("truncation") or spec.get("padding")):  # only its later releases heed these
        return None
    side = config.get("truncation_side") or (spec.get("truncation") or {}).get("direction", "right")
    inputs = config.get("model_input_names")
    typed_by_default = family.has_type_ids or (not family.tokens and is_transformers_4())
    has_type_ids = typed_by_default if inputs is None else "token_type_ids" in inputs
    # transformers 5 hands a class's Unigram scores over as Python floats; earlier ones leave them to `tokenizers`.
    rebuilt = bool(family.tokens) and isinstance(spec["model"]["vocab"], list)
    exact_scores = rebuilt and not is_transformers_4()
    left = side.lower() == "left"
    return Definition(files.json, ids.get("eos"), ids.get("pad"), left, False, has_type_ids, exact_scores)
