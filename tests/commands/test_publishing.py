"""An export's model card, and its upload by the real hub client to a stand-in on loopback."""

import shlex
import shutil
import textwrap

import pytest
from bs4 import BeautifulSoup
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

from rota.cli.main import main
from tests.support import checkpoints
from tests.support.checkpoints import questions, read_lines, write_lines
from tests.support.hub_server import TOKEN, hub_server
from tests.support.judge_server import completion, judge_server
from tests.support.runs import files_of, flat_adapter


@pytest.fixture
def export(tmp_path):
    calls = iter(range(100))

    def run(checkpoint, *flags, status=0):
        folder = tmp_path / f"export-{next(calls)}"
        assert main(["export", f"--ckpt_dir={checkpoint}", f"--out_dir={folder}", *flags]) == status
        return folder

    return run


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with hub_server() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


def card_of(folder):
    return ModelCard((folder / "README.md").read_text())


def code_after(heading, card):
    """Return the first indented block of code under a heading."""
    paragraphs = card.text.partition(f"## {heading}")[2].split("\n\n")
    start = next(index for index, text in enumerate(paragraphs) if text.startswith("    "))
    end = next((i for i in range(start, len(paragraphs)) if not paragraphs[i].startswith("    ")), None)
    return textwrap.dedent("\n\n".join(paragraphs[start:end]))


def test_the_recipe_of_a_card_trains_the_same_adapter(export, tmp_path, actor_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(actor_dir, "model")
    write_lines(tmp_path / "a.jsonl", questions(4))
    (tmp_path / "r.py").write_text("def length(completions, **_):\n    return [len(text) for text in completions]")
    flags = (
        "--actor_ckpt_dir model --train_file a.jsonl --reward_fn r.py:length --max_new_tokens 6 --stop 1 --stop '2 '"
    )
    # DAPO's own default for kl_coef is 0, and 0.05 is the flag's.
    flags += """ --algorithm dapo --kl_coef 0.05 --max_rounds 2 --lr 1e-2 --prompt_template "It's {instruction} ```" """
    assert main(["train", *shlex.split(flags), "--log_dir=first"]) == 0
    card = card_of(export("first/actor/latest"))
    _, *words = shlex.split(code_after("Training", card).replace("\\\n", ""))
    assert main([*words, "--log_dir=second"]) == 0
    assert flat_adapter(tmp_path / "second/actor/latest").equal(flat_adapter(tmp_path / "first/actor/latest"))
    assert card.data.tags == ["rota", "dapo"]
    assert "after round 2" in card.text
    assert "which a server will not add" in card.text


def test_a_card_has_the_results_of_its_own_checkpoint_and_no_local_path(export, train, tmp_path):
    held_out = write_lines(tmp_path / "test.jsonl", questions(5, 20))
    run = train(label_file=held_out, epochs=2, lr=0.1, first_round_lr_scale=1)
    before, *later = (
        f"{line['reward_mean']:.3f} ({line['reward_mean_low']:z.3f} to {line['reward_mean_high']:.3f})"
        for line in run.evaluations
    )
    assert len({before, *later}) == 3
    best = later[run.evaluations[2]["reward_mean"] > run.evaluations[1]["reward_mean"]]
    for name, after in ("epoch-1", later[0]), ("epoch-2", later[1]), ("latest", later[1]), ("best", best):
        card = card_of(export(run.log_dir / "actor" / name))
        assert f"| Mean reward | {before} | {after} |" in card.text
        assert "5 held-out records from `…/test.jsonl`" in card.text
        assert str(tmp_path.parent) not in card.content
        assert ("optimistic" in card.text) == (name == "best")
    critic = card_of(export(run.critic_dir))
    assert ("## Results" in critic.text, critic.data.pipeline_tag) == (False, "text-classification")


def test_neither_a_card_nor_a_report_shows_what_is_private_about_a_judge(export, train, tmp_path):
    rubric = tmp_path / "rubric.txt"
    rubric.write_text("Rate this: {response}")
    with judge_server(lambda request: completion("Score: 5")) as judge:
        run = train(**judge.flags, judge_prompt=rubric, judge_options={"api_key": "sk-secret"})
    card = card_of(export(run.actor_dir))
    assert "--judge_url URL" in card.text
    for text in card.content, (run.log_dir / "report.html").read_text():
        assert "…/rubric.txt" in text
        assert [private for private in (judge.url, "sk-secret", str(tmp_path)) if private in text] == []


def test_a_users_templates_stay_text_in_a_card(export, train):
    template = "{instruction} <think></think>\n*then* <img src=x> [a](b)"
    card = card_of(export(train(prompt_template=template, stop="</answer>").actor_dir))
    page = BeautifulSoup(MarkdownIt().render(card.text), "html.parser")
    assert page.find_all(["think", "em", "img", "a"]) == []
    assert f"of the form {template!r}" in page.get_text()
    assert '--stop ["</answer>"]' in page.get_text()


@pytest.mark.parametrize(("form", "library"), [("hf", "transformers"), ("peft", "peft")])
def test_the_code_of_a_card_loads_the_export(export, train, monkeypatch, tmp_path, form, library):
    card = card_of(export(train().actor_dir, f"--format={form}"))
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code_after("Use", card), names)
    assert names["model"].config.vocab_size == checkpoints.VOCAB_SIZE
    assert (card.data.library_name, card.data.base_model) == (library, None)


def test_a_checkpoint_outside_its_run_needs_run_dir(export, train, tmp_path, warned, capsys):
    run = train(actor_save_dir=tmp_path / "elsewhere")
    assert "## Training" not in card_of(export(run.actor_dir)).text
    assert "Give --run_dir" in warned[-1]
    assert "--lr 0.001" in card_of(export(run.actor_dir, f"--run_dir={run.log_dir}")).text
    export(run.actor_dir, f"--run_dir={train().log_dir}", status=2)
    assert "is not the folder of the run that wrote" in capsys.readouterr().err


def test_a_fully_trained_model_names_the_model_that_it_started_from(export, tmp_path, actor_dir):
    file = write_lines(tmp_path / "a.jsonl", [record | {"output": "1"} for record in questions(2)])
    flags = [f"--train_file={file}", f"--label_file={file}", f"--save_dir={tmp_path}/sft", "--lora_rank=0"]
    assert main(["sft", f"--ckpt_dir={actor_dir}", *flags]) == 0
    card = card_of(export(tmp_path / "sft/epoch-1"))
    before, after = (line["loss"] for line in read_lines(tmp_path / "sft/evaluations.jsonl"))
    assert f"based on `{actor_dir.name}`" in card.text
    assert f"| Loss | {before:.3f} | {after:.3f} |" in card.text
    assert "based on" not in card_of(export(shutil.move(tmp_path / "sft/epoch-1", tmp_path / "moved"))).text


def test_an_upload_holds_the_export_and_replaces_earlier_weights(export, train, hub, capsys, warned):
    adapter = train().actor_dir
    merged = export(adapter, "--push_to_hub=owner/model")
    assert hub.repositories == {"owner/model": files_of(merged)}
    assert 'from_pretrained("owner/model")' in card_of(merged).text
    assert f"Uploaded to {hub.url}/owner/model" in capsys.readouterr().out

    others = {"notes.txt", "model.fp16.safetensors", "models/v1/model.safetensors", "v1/adapter_model.safetensors"}
    earlier = {"chat_template.jinja", "tokenizer.model", "pytorch_model.bin", "model-00001-of-00002.safetensors"}
    hub.repositories["owner/model"] |= dict.fromkeys(others | earlier, b"old")
    as_adapter = export(adapter, "--push_to_hub=owner/model", "--format=peft")
    assert files_of(as_adapter).items() <= hub.repositories["owner/model"].items()
    assert hub.repositories["owner/model"].keys() - files_of(as_adapter).keys() == others
    assert "which other machines lack" in warned[-1]

    export(adapter, "--push_to_hub=owner/open", "--private=false")
    assert hub.is_private == {"owner/model": True, "owner/open": False}


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("", "owner/model", "needs a token"),
        ("wrong", "owner/model", "cannot log in"),
        (TOKEN, "true", "should name a repository as OWNER/NAME"),
        (TOKEN, "owner/a--b", "should name a repository as OWNER/NAME"),
    ],
)
def test_an_upload_that_cannot_work_is_refused_before_the_export(
    export, actor_dir, hub, monkeypatch, capsys, token, name, message
):
    monkeypatch.setenv("HF_TOKEN", token)
    assert not export(actor_dir, f"--push_to_hub={name}", status=2).exists()
    assert message in capsys.readouterr().err
    assert hub.repositories == {}


def test_a_failed_upload_keeps_the_export(export, actor_dir, hub, capsys):
    folder = export(actor_dir, "--push_to_hub=another/model", status=2)
    error = capsys.readouterr().err
    assert "You may not create a model" in error
    assert f"hf upload another/model {folder} . --private" in error
    assert (folder / "model.safetensors").is_file()
