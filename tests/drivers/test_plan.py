"""What is settled or refused before any weights load."""

import json

import pytest

from rota import RotaError
from rota.config.resolve import resolve_config
from rota.drivers.opening import describe_run
from rota.drivers.plan import make_plan
from rota.parallel.mesh import Mesh
from rota.weights.base import BaseWeights
from tests.support.checkpoints import (
    TEXTS,
    hf_tokenizer,
    llama,
    questions,
    save,
    save_sentencepiece,
    with_lora,
    write_lines,
)
from tests.support.meta_format import save_meta

OTHER_TEXTS = [text.upper() for text in TEXTS]


@pytest.fixture
def plan(tmp_path, actor_dir, monkeypatch):
    monkeypatch.delattr(BaseWeights, "read")
    defaults = {"actor_ckpt_dir": actor_dir, "train_file": questions(4), "log_dir": tmp_path / "run", "task": "gsm8k"}
    return lambda **flags: make_plan(resolve_config(defaults | flags))


def test_the_critic_is_the_reward_model_only_if_that_fits(plan, tmp_path, actor_dir, reward_dir):
    larger = save(tmp_path / "larger", llama(classifier=True, hidden_size=48), hf_tokenizer())
    foreign = save(tmp_path / "foreign", llama(classifier=True), hf_tokenizer(texts=OTHER_TEXTS))
    for reward, expected in (reward_dir, reward_dir), (larger, actor_dir), (foreign, actor_dir), (None, actor_dir):
        critic = plan(reward_model_ckpt_dir=reward).cast.critic
        assert critic.base.location.folder == expected
        assert (critic.adapter.head is None) == (expected == actor_dir)


def test_a_critic_with_another_vocabulary_is_refused(plan, tmp_path):
    with pytest.raises(RotaError, match="another vocabulary"):
        plan(critic_ckpt_dir=save(tmp_path / "a", llama(), hf_tokenizer(texts=OTHER_TEXTS)))
    with pytest.raises(RotaError, match="vocabulary of 64 tokens"):
        plan(critic_ckpt_dir=save_meta(tmp_path / "b", llama(vocab_size=64)))


def test_a_model_without_the_head_that_its_role_needs_is_refused(plan, tmp_path, actor_dir):
    with pytest.raises(RotaError, match="has no value head"):
        plan(reward_model_ckpt_dir=actor_dir)
    tied = save(tmp_path / "tied", llama(classifier=True, tie_word_embeddings=True))
    for classifier in tied, save_meta(tmp_path / "meta", llama(classifier=True)):
        with pytest.raises(RotaError, match="lacks the output weights"):
            plan(actor_ckpt_dir=classifier)


def test_llama_3s_shards_take_the_given_tokenizer_in_every_role(plan, tmp_path, actor_dir):
    actor, reward = save_meta(tmp_path / "a", llama()), save_meta(tmp_path / "r", llama(classifier=True))
    for folder in actor, reward:
        (folder / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    made = plan(actor_ckpt_dir=actor, critic_ckpt_dir=actor, reward_model_ckpt_dir=reward, tokenizer_path=actor_dir)
    assert made.cast.reward_model.shares_tokenizer


def test_a_reward_models_template_is_tried_at_once(plan, tmp_path):
    strict = hf_tokenizer("{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}1")
    with pytest.raises(RotaError, match=r"--reward_model_ckpt_dir: .*no system.*--system_prompt"):
        plan(reward_model_ckpt_dir=save(tmp_path / "r", llama(classifier=True), strict), system_prompt="The")


def test_a_short_context_or_a_small_tokenizer_gets_a_warning(plan, tmp_path, capsys):
    reward = save(tmp_path / "r", llama(classifier=True, max_position_embeddings=24), hf_tokenizer())
    assert {prompt.room for prompt in plan(reward_model_ckpt_dir=reward, max_new_tokens=60).training_set} == {60}
    assert "the reward model was trained for 24" in capsys.readouterr().err
    plan(tokenizer_path=save_sentencepiece(tmp_path / "small.model", 50))
    assert "has 50 tokens, but the actor's vocabulary has 61" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["config.json", "results-epoch-0-0.41.json"])
def test_a_folder_with_someone_elses_files_is_refused(plan, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(RotaError, match=f"holds {name}, which Rota did not write"):
        plan(log_dir=tmp_path)


@pytest.mark.parametrize("flag", ["log_dir", "actor_ckpt_dir", "chat_template", "tokenizer_path", "train_file"])
def test_an_impossible_path_is_explained(plan, flag):
    with pytest.raises(RotaError, match="too long"):
        plan(**{flag: "/" + "x" * 300})


def test_a_loaded_adapter_keeps_its_rank(plan, tmp_path, actor_dir):
    adapter = save(tmp_path / "adapter", with_lora(llama(), actor_dir))
    assert plan(actor_ckpt_dir=adapter).settings()["lora_rank"] is None  # the critic's is 16
    assert plan(actor_ckpt_dir=adapter, critic_ckpt_dir=adapter).settings()["lora_rank"] == 4
    assert plan(actor_ckpt_dir=adapter, lora_rank=4, lora_alpha=8).config.lora_rank == 4
    for flags in {"lora_rank": 16}, {"lora_alpha": 4}:
        with pytest.raises(RotaError, match="a loaded adapter keeps its own"):
            plan(actor_ckpt_dir=adapter, **flags)


def test_where_the_tokenizer_is_looked_for(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    meta = save_meta(tmp_path / "llama" / "7B", llama())
    with pytest.raises(RotaError, match="Give --tokenizer_path"):
        plan(actor_ckpt_dir=meta)
    (tmp_path / "config").mkdir()
    for folder in tmp_path / "config", meta.parent, meta:
        file = save_sentencepiece(folder / "tokenizer.model")
        assert plan(actor_ckpt_dir=meta).cast.tokenizer.path.resolve() == file
    with pytest.raises(RotaError, match="has 70 tokens"):
        plan(actor_ckpt_dir=meta, tokenizer_path=save_sentencepiece(tmp_path / "large.model", 70))


def test_a_long_prompt_is_named_with_its_line(plan, tmp_path, capsys):
    length = len(hf_tokenizer()(questions(1)[0]["instruction"]).input_ids)
    file = write_lines(tmp_path / "data.jsonl", [*questions(1), {"instruction": "1 + " * 40, "label": "1"}])
    assert [prompt.room for prompt in plan(train_file=file, max_seq_len=length + 1).training_set] == [1]
    assert f"{file}, line 2" in capsys.readouterr().err
    with pytest.raises(RotaError, match="Every prompt leaves no room"):
        plan(train_file=file, max_seq_len=length)


@pytest.mark.parametrize(
    ("flags", "max_seq_len", "total"),
    [({}, 512, 512), ({"max_new_tokens": 5000}, 2048, 2048), ({"max_new_tokens": 900, "max_seq_len": 64}, 64, 64)],
)
def test_max_new_tokens_alone_lifts_max_seq_len(plan, tmp_path, flags, max_seq_len, total):
    made = plan(actor_ckpt_dir=save(tmp_path / "a", llama(max_position_embeddings=2048), hf_tokenizer()), **flags)
    assert made.max_seq_len == max_seq_len
    assert {len(prompt.ids) + prompt.room for prompt in made.training_set} == {total}


@pytest.mark.parametrize(("label", "message"), [(None, "needs a label"), ("many", "no answer in the label 'many'")])
@pytest.mark.parametrize("flag", ["train_file", "label_file"])
def test_a_label_that_the_grader_cannot_use_is_named(plan, flag, label, message):
    with pytest.raises(RotaError, match=f"{flag}, record 3: .*{message}"):
        plan(**{flag: [*questions(2), {"instruction": "What", "label": label}]})


def test_nothing_that_was_trained_is_overwritten(plan, tmp_path):
    with pytest.raises(RotaError, match="both be saved"):
        plan(actor_save_dir=tmp_path / "x", critic_save_dir=tmp_path / "y" / ".." / "x")
    (tmp_path / "old" / "epoch-2").mkdir(parents=True)
    with pytest.raises(RotaError, match="epoch-2 already exists"):
        plan(critic_save_dir=tmp_path / "old", epochs=2)
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(RotaError, match="already holds a run"):
        plan(log_dir=tmp_path)
    with pytest.raises(RotaError, match="is not a folder"):
        plan(log_dir=tmp_path / "metrics.jsonl" / "run")


def test_each_epoch_sees_every_prompt_once_in_a_new_order(plan):
    made = plan(train_file=questions(10), rollout_size=4)
    first, second = ([[prompt.index for prompt in prompts] for prompts in made.rounds(epoch)] for epoch in (1, 2))
    assert [len(indices) for indices in first] == [4, 4, 2]
    assert sorted(index for indices in first for index in indices) == list(range(10))
    assert first != second


def test_the_flags_that_are_offered_undo_every_departure_from_llama_rlhf(plan, tmp_path):
    save_sentencepiece(tmp_path / "tokenizer.model")
    models = {
        "actor_ckpt_dir": save_meta(tmp_path / "actor", llama()),
        "reward_model_ckpt_dir": save_meta(tmp_path / "reward", llama(classifier=True)),
    }
    _, found, departures = describe_run(plan(**models), Mesh()).partition("departs from llama-rlhf")
    assert found
    words = [word for line in departures.splitlines()[1:] for word in line[line.index("--") :].split()]
    undone = {flag.removeprefix("--"): value for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert {"top_k", "kl_coef", "rollout_size", "reward_pooling", "reward_scaling"} <= undone.keys()
    assert "departs" not in describe_run(plan(**models, **undone), Mesh())
    assert "departs" not in describe_run(plan(), Mesh())


def test_the_saved_settings_describe_the_same_run(plan, tmp_path, reward_dir):
    file = write_lines(tmp_path / "data.jsonl", questions(4))
    settings = plan(train_file=file, reward_model_ckpt_dir=reward_dir, max_new_tokens=9).settings()
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert make_plan(resolve_config({"config": tmp_path / "config.json"})).settings() == settings
