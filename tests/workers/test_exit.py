"""A program that ends in the middle of passes ends quietly, and their clean-up runs."""

import subprocess
import sys

from tests.support import write_jsonl

SCRIPT = """
import atexit, sys, threading, time
atexit.register(time.sleep, 0.2)  # time for the daemon thread to go on
import torch_loaders as tl

def rows():
    try:
        yield from ({"a": number} for number in range(1000))
    finally:
        sys.stdout.write(f"closed with {tl.__name__}\\n")

def in_background(begun):
    for _ in tl.from_iterable(range(9)).repeat():
        begun.set()
        time.sleep(0.01)
    print("an endless pipe ended", flush=True)

threading.Thread(target=in_background, args=(begun := threading.Event(),), daemon=True).start()
begun.wait()
text = lambda: tl.read_jsonl(sys.argv[1]).batch(2)
pipes = [text().loader(num_workers=1), text(), text().prefetch(), tl.read_text(sys.argv[1]), tl.from_iterable(rows)]
passes = [iter(pipe) for pipe in pipes]
for each in passes:
    next(each)
unread = iter(text().prefetch())
"""


def test_a_script_that_leaves_passes_half_read_ends_quietly(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": 1}] * 1000)
    done = subprocess.run([sys.executable, "-c", SCRIPT, path], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr, set(done.stdout.splitlines())) == (0, "", {"closed with torch_loaders"})
