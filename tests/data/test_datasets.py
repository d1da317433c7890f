"""Records from the datasets library, from pandas and from generators."""

import pickle
import sys

import datasets
import numpy as np
import pandas as pd
import pytest

from rota import RotaError
from rota.cli.main import main
from rota.config.resolve import resolve_config
from rota.data.demonstrations import read_demonstrations
from rota.data.fields import Keys
from rota.data.preferences import read_preferences
from rota.data.records import read_records
from tests.support import checkpoints
from tests.support.runs import assert_identical_runs

# The records differ in their fields, and so do their messages.
RECORDS = [
    {"prompt": [{"role": "user", "content": "What is 8 + 6?"}], "answer": 14, "bonus": 0.1, "tests": {"a": [1, 2]}},
    {"prompt": [{"from": "human", "value": "What is 1 + 1?"}], "bonus": 2.0, "tests": {"b": "x"}},
    {"question": "What is 2?", "choices": ["1", "2"], "answer": 1},
]
COLUMNS = {
    name: [record.get(name) for record in RECORDS]
    for name in ("prompt", "question", "choices", "answer", "bonus", "tests")
}


def saved(dataset, folder):
    dataset.save_to_disk(folder)
    return folder


class Indexed:
    """A data set in PyTorch's style. Beyond its length it raises something other than IndexError."""

    def __len__(self):
        return len(RECORDS)

    def __getitem__(self, index):
        return dict(enumerate(RECORDS))[index]


SOURCES = {
    "PyTorch's Dataset": lambda _: Indexed(),
    "generator": lambda _: (record for record in RECORDS),
    "Dataset": lambda _: datasets.Dataset.from_dict(COLUMNS),
    "Dataset of tensors": lambda _: datasets.Dataset.from_dict(COLUMNS).with_format("torch"),
    "IterableDataset": lambda _: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset().with_format("numpy"),
    "DataFrame": lambda _: pd.DataFrame(RECORDS),
    "DataFrame from Arrow": lambda _: datasets.Dataset.from_dict(COLUMNS).to_pandas(),
    "folder": lambda folder: saved(datasets.Dataset.from_dict(COLUMNS), folder / "saved"),
}


def checked(source):
    return resolve_config({"actor_ckpt_dir": "a", "log_dir": "l", "task": "exact", "train_file": source}).train_file


def read(source):
    return read_records(checked(source), "train_file")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The data set acme/sums, with two configs. `load_dataset` finds it in the working folder, without a network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "acme" / "sums"
    folder.mkdir(parents=True)
    card = "---\nconfigs:\n"
    for name, start in ("easy", 0), ("hard", 50):
        card += f"- config_name: {name}\n  data_files:\n"
        for split, offset in ("train", 0), ("test", 8):
            checkpoints.write_lines(folder / f"{name}-{split}.jsonl", checkpoints.questions(8, start + offset))
            card += f"  - {{split: {split}, path: {name}-{split}.jsonl}}\n"
    (folder / "README.md").write_text(card + "---\n")


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_records_as_they_were_written(kind, tmp_path):
    records = read(SOURCES[kind](tmp_path))
    assert [(record.instruction, record.label, record.is_conversation) for record in records] == [
        ("What is 8 + 6?", "14", True),
        ("What is 1 + 1?", None, True),
        ("What is 2?\nA. 1\nB. 2", "B", False),
    ]
    assert [record.fields for record in records] == RECORDS
    assert [type(records[0].fields[name]) for name in ("prompt", "answer", "bonus")] == [list, int, float]


def test_a_missing_value_can_be_indexed_also_after_pickling():
    fields = pickle.loads(pickle.dumps(read(pd.DataFrame(RECORDS))[1].fields))
    assert fields["answer"] is None
    assert fields.get("answer", 7) == 7
    with pytest.raises(KeyError):
        fields["anwser"]


def test_a_list_of_rows_from_arrow_is_read_too():
    dataset = datasets.Dataset.from_dict(COLUMNS).select([0, 1])
    for rows in dataset.to_list(), dataset.to_pandas().to_dict("records"):
        assert [record.instruction for record in read(rows)] == ["What is 8 + 6?", "What is 1 + 1?"]


def test_a_generator_may_yield_numpy_values_and_reuse_its_dictionary():
    def rows():
        row = {"choices": np.array(["x", "y"]), "when": pd.NaT}
        for number in np.arange(2):
            row.update(question=f"Q{number}", answer=number)
            yield row

    assert [record.fields for record in read(rows())] == [
        {"choices": ["x", "y"], "question": "Q0", "answer": 0},
        {"choices": ["x", "y"], "question": "Q1", "answer": 1},
    ]


def test_a_datasets_transform_is_applied():
    dataset = datasets.Dataset.from_dict({"n": [1, 2]})
    transformed = dataset.with_transform(lambda batch: {"prompt": [f"Say {n}" for n in batch["n"]]})
    assert [record.instruction for record in read(transformed)] == ["Say 1", "Say 2"]


def test_supervised_rows_use_the_columns_that_they_fill(messages):
    rows = [{"instruction": "A", "output": "a"}, {"prompt": "B", "completion": "b"}, {"instruction": "C"}]
    examples = read_demonstrations(checked(pd.DataFrame(rows)), "train_file", Keys(), None)
    assert [(example.record.instruction, example.sides) for example in examples] == [("A", (["a"],)), ("B", (["b"],))]
    pairs = [{"prompt": "A", "chosen": "a", "rejected": "b"}, {"prompt": "B", "chosen": "a"}]
    assert len(read_preferences(checked(pd.DataFrame(pairs)), "train_file", Keys())) == 1
    assert [text.rpartition(": ")[2] for text in messages] == ["train_file, record 3.", "train_file, record 2."]


def test_every_source_gives_the_same_run_and_resumes_it(train, tmp_path):
    def reward(prompts, responses, records):
        return [len(text) * record.get("bonus", 1) for text, record in zip(responses, records, strict=True)]

    expected = train(train_file=RECORDS, reward_fn=reward, epochs=2).log_dir
    train(train_file=SOURCES["generator"](tmp_path), reward_fn=reward, log_dir=tmp_path / "mixed")
    resumed = train(train_file=SOURCES["DataFrame"](tmp_path), reward_fn=reward, epochs=2, log_dir=tmp_path / "mixed")
    assert_identical_runs(resumed.log_dir, expected)


@pytest.mark.usefixtures("hub")
def test_a_name_on_the_hub_picks_a_config_and_a_split(actor_dir, capsys):
    records = read("hf://datasets/acme/sums:hard@test")
    assert [record.fields for record in records] == checkpoints.questions(8, 58)
    words = f"check --actor_ckpt_dir {actor_dir} --task gsm8k --log_dir run --device cpu --train_file".split()
    assert main([*words, "hf://datasets/acme/sums:easy@train[2:5]"]) == 0
    output = capsys.readouterr().out
    assert "3 prompts" in output
    assert "comes from hf://datasets/acme/sums:easy@train[2:5], row 1, with the label '2'" in output


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/sums:easy", r"should look like hf://datasets/OWNER/NAME\[:CONFIG\]@SPLIT"),
        ("acme/sums@train", "'easy', 'hard'.* Write it as hf://datasets/acme/sums:CONFIG@train"),
        ("acme/sums:medium@train", "'medium' not found.*'easy', 'hard'"),
        ("acme/sums:easy@dev", "dev.*'train', 'test'"),
        ("acme/absent@train", "cannot be loaded: .*acme/absent"),
    ],
)
def test_a_wrong_name_on_the_hub_is_explained(name, message):
    with pytest.raises(RotaError, match=message):
        read(f"hf://datasets/{name}")


def test_a_dataset_dict_gets_a_message_that_names_its_splits(tmp_path):
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict(COLUMNS) for name in ("train", "dev")})
    with pytest.raises(
        RotaError, match=r"--train_file is a DatasetDict with the splits train, dev.*dataset\['train'\]"
    ):
        read(splits)
    with pytest.raises(RotaError, match=f"the splits train, dev. Give one, as in {tmp_path}/train"):
        read(saved(splits, tmp_path))
    assert len(read(tmp_path / "dev")) == 3


def test_a_damaged_folder_and_a_missing_library_are_explained(tmp_path, monkeypatch):
    folder = SOURCES["folder"](tmp_path)
    next(folder.glob("*.arrow")).write_bytes(b"cut")
    with pytest.raises(RotaError, match="saved is not a whole save_to_disk folder"):
        read(folder)
    monkeypatch.setitem(sys.modules, "datasets", None)
    for source in folder, "hf://datasets/acme/sums@train":
        with pytest.raises(RotaError, match=r"pip install 'datasets>=4'"):
            read(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter([]), "holds no records. If it is a generator"),
        (({"prompt": str(int(text))} for text in "1x"), "--train_file failed at record 2: ValueError: invalid literal"),
        (iter(["text"]), "record 1: a record should be an object"),
        ({"prompt": ["A", "B"]}, "is a dictionary"),
        (pd.DataFrame([["A", "B"]], columns=["prompt", "prompt"]), "several columns named 'prompt'"),
        (12, "should be a path or an iterable of records"),
    ],
)
def test_what_is_no_iterable_of_records_is_refused(source, message):
    with pytest.raises(RotaError, match=message):
        read(source)
