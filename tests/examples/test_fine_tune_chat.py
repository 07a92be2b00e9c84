import runpy
from pathlib import Path

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "fine_tune_chat.py")


def test_it_trains_the_calls_and_answers_to_a_falling_loss(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [EXAMPLE, "--tiny", "--steps", "16", "--length", "256", "--output", str(tmp_path)])
    losses = [entry["loss"] for entry in runpy.run_path(EXAMPLE)["main"]() if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]
    assert "<tool_call>" in capsys.readouterr().out
