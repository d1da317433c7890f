import json

import pytest

from rota.cli.main import main
from tests.monitoring.folders import text_of
from tests.support.checkpoints import read_lines
from tests.support.runs import rollouts


def test_the_demo_takes_train_flags_and_never_reuses_a_folder(tmp_path, actor_dir, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "demo").mkdir(parents=True)
    flags = ["--actor_ckpt_dir", str(actor_dir), "--max_new_tokens=2", "--rollout_size=all", "--epochs=1"]
    assert main(["demo", *flags]) == 0
    out = capsys.readouterr().out
    before, after = read_lines(tmp_path / "runs/demo-2/evaluations.jsonl")
    assert f"Held-out accuracy: {before['accuracy']:.1%} before, {after['accuracy']:.1%} after" in out
    assert out.count("    before  ") == out.count("    after   ") == 4
    assert "not arithmetic" in " ".join(out.split())
    (baseline,) = (json.loads(path.read_text()) for path in (tmp_path / "runs/demo-2/baseline").glob("summary-*"))
    assert (baseline["model"], baseline["records"]) == (str(actor_dir), 150)
    assert (baseline["settings"]["chat_template"], baseline["settings"]["max_new_tokens"]) == ("auto", 2)
    assert f"The fair baseline is {baseline['accuracy']:.1%}" in out
    page = text_of((tmp_path / "runs/demo-2/report.html").read_text())
    assert "the demo's arithmetic questions · graded by the final number" in page
    assert f"Fair baseline {baseline['accuracy']:.1%}" in page
    assert "gsm8k" not in page.partition("Settings")[0]
    assert "The adapter is in runs/demo-2/actor/epoch-1" in out
    assert (tmp_path / "runs/demo-2/actor/epoch-1/adapter_model.safetensors").is_file()


@pytest.mark.parametrize(
    ("flags", "critic"), [([], "shared"), (["--critic=separate"], "separate"), (["--algorithm=grpo"], None)]
)
def test_the_game_is_played_on_its_held_out_ranges(tmp_path, actor_dir, monkeypatch, capsys, flags, critic):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--game", f"--actor_ckpt_dir={actor_dir}", "--prompts_per_epoch=8", *flags]) == 0
    assert "Held-out games won: 0.0% before, 0.0% after (162 games)" in capsys.readouterr().out
    files = {path.name for path in (tmp_path / "runs/game").rglob("*")}
    assert ("value_head.safetensors" in files, "critic" in files) == (critic == "shared", critic == "separate")
    assert all(row["instruction"].startswith("Guess my number") for row in rollouts(tmp_path / "runs/game"))
