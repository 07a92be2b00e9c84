"""Tokenizing in fresh processes, threads, forks and spawned workers."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.tokenize.tokenizers_under_test import BERT, GPT2, SMOL, T5, XLMR
from torch_loaders.tokenize.stage import Tokenize


def python(code, tmp_path, **environment):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(code))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120, env=environment)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module", autouse=True)
def warm_cache():
    for name in (GPT2, BERT, T5, XLMR, SMOL):
        Tokenize(name).order()


def test_a_warm_start_needs_neither_transformers_nor_the_network(tmp_path):
    code = """
        import sys
        import pytest
        from tests.tokenize.tokenizers_under_test import *
        from torch_loaders.tokenize.chat import TokenizeChat
        from torch_loaders.tokenize.stage import Tokenize

        def refuse(event, arguments):
            assert event not in ("socket.connect", "socket.getaddrinfo"), arguments

        sys.addaudithook(refuse)
        sys.modules["transformers"] = sys.modules["datasets"] = None
        stages = [*map(Tokenize, (GPT2, BERT, T5, XLMR, SMOL)), TokenizeChat(SMOL)]
        assert [stage.pad_id for stage in stages if stage.key() and stage.order()] == [None, 0, 0, 1, 2, 2]
        assert not {"tokenizers", "fastokens"} & set(sys.modules)
        assert run(stages[0], text=["Hello"]) == {"input_ids": [[15496, 50256]]}
        assert run(stages[1], text=["Hello"]) == {"input_ids": [[101, 7592, 102]]}
        with pytest.raises(ImportError, match=r"torch_loaders.huggingface., or pass .*tokenizer.json"):
            stages[4].prepare()
        with pytest.raises(ImportError, match=r"torch_loaders.huggingface."):
            import torch_loaders.huggingface
        with pytest.raises(ImportError, match=r"torch_loaders.huggingface."):
            sys.modules["torch_loaders"].from_huggingface(None)
    """
    python(code, tmp_path)


def test_threads_forks_and_spawned_workers_agree(tmp_path):
    code = """
        import multiprocessing, threading
        from concurrent.futures import ThreadPoolExecutor
        from tests.tokenize.tokenizers_under_test import *
        from torch_loaders.tokenize.stage import Tokenize

        TEXTS = odd_texts(60) + ["many words " * 4000]

        def everything(stages):
            return [run(stage, text=TEXTS) for stage in stages]

        def check(stages, expected):
            assert everything(stages) == expected

        def keep_busy():
            while not done.is_set():
                everything(stages)

        if __name__ == "__main__":
            stages = [Tokenize(GPT2), Tokenize(BERT)]
            with ThreadPoolExecutor(4) as pool:
                expected, *others = pool.map(everything, [stages] * 4)
            assert others == [expected] * 3
            done = threading.Event()
            threading.Thread(target=keep_busy).start()
            try:
                for method in ["fork"] * 4 + ["spawn"]:
                    context = multiprocessing.get_context(method)
                    child = context.Process(target=check, args=(stages, expected), daemon=True)
                    done.set() if method == "spawn" else None
                    child.start()
                    child.join(60)
                    assert child.exitcode == 0
            finally:
                done.set()
    """
    python(code, tmp_path, TOKENIZERS_PARALLELISM="true", PYTHONWARNINGS="ignore::DeprecationWarning,ignore:tokenize(")
