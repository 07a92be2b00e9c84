"""Which route a tokenizer takes, and that its key and its ids stay in step."""

import json
import shutil

import pytest
import tokenizers

from tests.tokenize.tokenizers_under_test import BERT, GPT2, SMOL, T5, load, odd_texts, reference, run
from torch_loaders.core.errors import DataError, RowError, is_at_least
from torch_loaders.tokenize import backends, files
from torch_loaders.tokenize.stage import Tokenize

TEXTS = [*odd_texts(40), "A <new> <New>x  <new>", "Zebra zebra"]


def ids(stage, texts=TEXTS):
    return run(stage, text=texts)["input_ids"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Saved tokenizers of the real classes, with vocabularies that load at once."""
    from transformers import BertTokenizerFast, GPT2TokenizerFast, PreTrainedTokenizerFast, RobertaTokenizerFast

    root = tmp_path_factory.mktemp("small")
    bert, gpt2 = (json.loads(reference(name).backend_tokenizer.to_str())["model"] for name in (BERT, GPT2))
    words, tokens = (sorted(model["vocab"], key=model["vocab"].get) for model in (bert, gpt2))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in gpt2["merges"][:744]]
    (root / "vocab.txt").write_text("\n".join(words[:3000]) + "\n")
    (root / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens[:1000])}))
    (root / "merges.txt").write_text("\n".join(["#version: 0.2", *merges]) + "\n")
    for name, kind in (("bert", BertTokenizerFast), ("gpt2", GPT2TokenizerFast), ("roberta", RobertaTokenizerFast)):
        kind.from_pretrained(root).save_pretrained(root / name)
    plain = PreTrainedTokenizerFast(tokenizer_file=str(root / "gpt2/tokenizer.json"), eos_token="<|endoftext|>")
    plain.save_pretrained(root / "plain")
    return root


def edited(folder, to, file, changes):
    shutil.copytree(folder, to, dirs_exist_ok=True)
    before = json.loads((to / file).read_text()) if (to / file).exists() else {}
    (to / file).write_text(json.dumps(before | changes))
    return to


NEW_TOKEN = {"content": "<new>", "lstrip": True, "rstrip": False, "normalized": False, "single_word": False}
CUT = {"direction": "Left", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
DIGITS = [
    {"type": "Digits", "individual_digits": True},
    {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
]


@pytest.mark.parametrize(
    ("family", "file", "changes", "direct"),
    [
        *((family, files.CONFIG, {}, True) for family in ("gpt2", "roberta", "bert", "plain")),
        ("gpt2", files.CONFIG, {"pad_token": "<|endoftext|>", "truncation_side": "left"}, True),
        ("gpt2", files.TOKENIZER, {"truncation": CUT}, True),
        ("plain", files.TOKENIZER, {"pre_tokenizer": {"type": "Sequence", "pretokenizers": DIGITS}}, True),
        ("gpt2", files.TOKENIZER, {"pre_tokenizer": {"type": "Sequence", "pretokenizers": DIGITS}}, False),
        ("gpt2", files.TOKENIZER, {"normalizer": {"type": "Lowercase"}}, False),
        ("gpt2", files.CONFIG, {"add_prefix_space": True}, False),
        ("gpt2", files.CONFIG, {"add_bos_token": True}, False),
        ("gpt2", files.CONFIG, {"split_special_tokens": True}, False),
        ("gpt2", files.CONFIG, {"pad_token": "<new>"}, False),
        ("gpt2", files.CONFIG, {"added_tokens_decoder": {"1001": NEW_TOKEN | {"special": False}}}, False),
        ("gpt2", files.SPECIAL_TOKENS, {"additional_special_tokens": ["<new>"], "eos_token": "<new>"}, False),
        ("gpt2", files.ADDED_TOKENS, {"<new>": 1001}, False),
        ("bert", files.CONFIG, {"do_lower_case": False}, False),
        ("bert", files.TOKENIZER, {"post_processor": None}, False),
        ("plain", files.MODEL_CONFIG, {"model_type": "qwen2"}, False),
    ],
)
def test_tokenizer_json_is_used_alone_only_where_transformers_agrees(small, tmp_path, family, file, changes, direct):
    folder = edited(small / family, tmp_path, file, changes)
    if file == files.ADDED_TOKENS and not is_at_least("transformers", "4.34"):
        pytest.skip("this transformers refuses the folder")
    own = load(folder)
    stage = Tokenize(folder, eos=False)
    assert stage.pad_id == own.pad_token_id
    assert ids(stage) == own(TEXTS)["input_ids"]
    assert ids(stage.replaced(max_length=9)) == own(TEXTS, truncation=True, max_length=9)["input_ids"]
    assert stage.eos_id == own.eos_token_id
    if is_at_least("transformers", "5"):  # earlier ones save other files
        assert ("object" not in stage.tokenizer._known) == direct


def test_an_object_is_read_once_and_never_changed(small):
    own = load(small / "gpt2", pad_token="<|endoftext|>")
    expected, untouched = own(TEXTS)["input_ids"], Tokenize(own, eos=False)
    own("leaves settings behind", truncation=True, padding="max_length", max_length=3)
    before = own.backend_tokenizer.to_str()
    stages = [Tokenize(own, eos=False, backend=backend) for backend in ("auto", "reference", "auto", "reference")]
    assert [ids(stage) for stage in stages[:2]] == [expected] * 2
    assert own.backend_tokenizer.to_str() == before
    own.add_tokens(["<new>"])
    assert [ids(stage) for stage in stages[2:]] == [expected] * 2
    assert stages[2].key() == untouched.key()
    later = Tokenize(own, eos=False)
    assert ids(later) == own(TEXTS)["input_ids"] != expected
    assert later.key() != untouched.key()
    assert later.order() != untouched.order()


def test_a_copy_of_an_object_keeps_its_unigram_scores():
    own = reference(T5)
    expected = own(TEXTS)["input_ids"]
    assert ids(Tokenize(own, backend="reference")) == ids(Tokenize(own.backend_tokenizer)) == expected


def test_a_folder_that_changes_under_a_pipe_is_noticed(small, tmp_path):
    stage = Tokenize(edited(small / "gpt2", tmp_path, files.CONFIG, {"add_prefix_space": True}))
    key = stage.key()
    edited(small / "gpt2", tmp_path, files.CONFIG, {"split_special_tokens": True})
    assert Tokenize(tmp_path).key() != key
    with pytest.raises(DataError, match="changed after this pipe read it"):
        stage.prepare()


def test_key_covers_the_arguments_and_order_ignores_how_ids_are_made(small, tmp_path):
    options = [{}, {"eos": False}, {"eos": 0}, {"eos": 1}, {"max_length": 8}, {"column": "b"}, {"pair": "b"}]
    options += [{"target": "b"}, {"backend": "reference"}, {"keep": ["b"]}, {"output": "b"}]
    stages = [Tokenize(small / "gpt2", **given) for given in options]
    assert len({repr(stage.key()) for stage in stages}) == len(stages)
    assert len({stage.order() for stage in stages}) == len(stages) - 3
    moved = Tokenize(shutil.copytree(small / "gpt2", tmp_path / "moved"))
    assert (moved.key(), moved.order()) == (stages[0].key(), stages[0].order())


def test_orders_are_golden():
    orders = [Tokenize(name).order() for name in (GPT2, BERT, T5, SMOL)]
    assert orders == ["tokenize(c103e6e2)", "tokenize(55ffef90)", "tokenize(13384c9d)", "tokenize(96e2f191)"]


@pytest.mark.filterwarnings("ignore:This sequence already has")
def test_tokenizers_with_code_of_their_own_are_called(small):
    from transformers import ByT5Tokenizer, GPT2TokenizerFast

    class Shouting(GPT2TokenizerFast):
        def __call__(self, text, **options):
            return super().__call__(text.upper(), **options)

    def spelling(text):
        return {"input_ids": [ord(character) for character in text]}

    for own, eos in ((Shouting.from_pretrained(small / "gpt2"), [1000]), (ByT5Tokenizer(), []), (spelling, [])):
        stage = Tokenize(own)
        assert ids(stage) == [own(text)["input_ids"] + eos for text in TEXTS]
        assert max(map(len, ids(stage.replaced(max_length=7)))) == 7
    keys = [Tokenize(ByT5Tokenizer(extra_ids=count)).key() for count in (1, 1, 2)]
    assert keys[0] == keys[1] != keys[2]


def test_a_bare_tokenizer_as_object_file_and_folder(small, tmp_path):
    bare = tokenizers.Tokenizer.from_file(str(small / "bert" / "tokenizer.json"))
    expected = [bare.encode(text).ids for text in TEXTS]
    bare.enable_truncation(4)
    bare.enable_padding(pad_id=7, length=500)
    bare.save(str(tmp_path / "tokenizer.json"))
    sources = (bare, tmp_path / "tokenizer.json", tmp_path)
    for stage in (*map(Tokenize, sources), Tokenize(bare, backend="reference")):
        assert (ids(stage), stage.pad_id) == (expected, 7)
    assert stage.decode([-100, 101, 1996]) == "[CLS] the"


@pytest.mark.parametrize(
    ("setting", "needed", "step"),
    [
        ("ignore_merges", "0.19.1", {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [], "ignore_merges": True}}),
        ("prepend_scheme", "0.15", {"pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"}}),
        ("byte_fallback", "0.14", {"model": {"type": "Unigram", "vocab": [["a", 0.0]], "byte_fallback": True}}),
    ],
)
def test_a_setting_that_an_old_tokenizers_would_pass_over_is_refused(tmp_path, monkeypatch, setting, needed, step):
    spec = {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}} | step
    (tmp_path / files.TOKENIZER).write_text(json.dumps(spec))
    monkeypatch.setattr(tokenizers, "__version__", "0.13.3")
    with pytest.raises(ImportError, match=f"{setting} in .*tokenizer.json needs tokenizers {needed} or later"):
        Tokenize(tmp_path).key()


def test_a_failure_in_the_tokenizer_names_the_row():
    bare = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="absent"))
    bare.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    assert ids(Tokenize(bare), ["a b", ""]) == [[0, 1], []]
    with pytest.raises(RowError, match="the tokenizer failed") as error:
        ids(Tokenize(bare), ["a b", "c"])
    assert error.value.index == 1


def test_fastokens_is_dropped_if_it_disagrees_on_the_probe(small, monkeypatch):
    encode = backends.Fastokens.encode
    monkeypatch.setattr(backends.Fastokens, "encode", lambda self, texts: encode(self, [t.strip() for t in texts]))
    monkeypatch.setattr(backends, "fastest", backends.fastest.__wrapped__)
    stage = Tokenize(small / "gpt2", eos=False)
    assert ids(stage) == load(small / "gpt2")(TEXTS)["input_ids"]
    assert stage.encoders[0].name == "tokenizers"


@pytest.mark.parametrize("name", [BERT, T5])
def test_long_documents_are_cut_without_changing_their_ids(name):
    texts = ["a", "".join(odd_texts(400)), ""]
    stage = Tokenize(name)
    assert ids(stage, texts) == reference(name)(texts)["input_ids"]
    assert vars(stage.encoders[0]._standard)["_can_cut"]


def test_what_is_not_a_tokenizer_is_named_on_first_use(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut.json").write_text('{"model": ')
    (tmp_path / "other.json").write_text("{}")
    faults = {"gone": "does not exist", "empty": "holds no tokenizer", "cut.json": "not valid JSON"}
    for name, cause in (faults | {"other.json": "not a tokenizer"}).items():
        stage = Tokenize(tmp_path / name)
        with pytest.raises((FileNotFoundError, DataError), match=f"{name}.* {cause}"):
            stage.key()
