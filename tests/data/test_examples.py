import pytest

from rota import RotaError
from rota.data.examples import read_demonstrations, read_preferences
from rota.data.fields import Keys

ASK, GOOD, BAD = (
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "A"},
    {"role": "assistant", "content": "B"},
)


def demonstrations(*records, key=None):
    return read_demonstrations(list(records), "train_file", Keys(), key, print)


def preferences(*records):
    return read_preferences(list(records), "train_file", Keys(), print)


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Q", "output": "A", "label": "7"},
        {"instruction": "Q", "output": ["A"]},
        {"Prompt": "Q", "Completion": "A"},
        {"question": "Q", "answer": "A"},
        {"prompt": [ASK], "completion": [GOOD]},
        {"messages": [ASK, GOOD]},
        {"prompt": "Q", "messages": [ASK, GOOD]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    ],
)
def test_the_forms_of_a_demonstration(record):
    (example,) = demonstrations(record)
    assert (example.record.instruction, example.record.history, example.sides) == ("Q", (), (["A"],))


def test_each_of_the_assistants_turns_is_learned():
    first, second = demonstrations({"messages": [ASK, BAD, ASK, GOOD]})
    assert (first.sides, second.sides, second.record.history) == ((["B"],), (["A"],), (ASK, BAD))


def test_the_response_key_wins():
    assert demonstrations({"prompt": "Q", "output": "B", "best": 7}, key="best")[0].sides == (["7"],)


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Q", "chosen": ["A"], "rejected": ["B", "A"]},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD], "messages": [ASK, GOOD]},
    ],
)
def test_the_forms_of_a_preference(record):
    (example,) = preferences(record)
    assert (example.record.instruction, example.sides) == ("Q", (["A"], ["B"]))


@pytest.mark.parametrize(
    ("prompt", "endings"),
    [("\n\nHuman: Q\n\nAssistant:", (" It is blue.", " It is black.")), ("The sky is", (" blue.", " black."))],
)
def test_a_prompt_that_is_only_implied_is_what_both_start_with(prompt, endings):
    (example,) = preferences({"chosen": prompt + endings[0], "rejected": prompt + endings[1]})
    assert (example.record.instruction, example.sides) == (prompt, ([endings[0]], [endings[1]]))


def test_a_record_without_a_rejected_response_is_named_and_left_out(capsys):
    pair = {"instruction": "Q", "chosen": ["A"], "rejected": ["B"]}
    assert len(preferences(pair, pair | {"rejected": []})) == 1
    assert "record 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("read", "record", "message"),
    [
        (demonstrations, {"instruction": "Q", "reply": "A"}, "has no response.*instruction, reply"),
        (demonstrations, {"messages": [ASK]}, "has no response"),
        (demonstrations, {"instruction": "Q", "output": {"a": 1}}, "should be text or a list"),
        (demonstrations, {"instruction": "Q", "output": "\ud800"}, "should be text"),
        (demonstrations, "Q", "should be an object"),
        (preferences, {"prompt": "Q", "chosen": "A"}, "needs a chosen and a rejected"),
        (preferences, {"chosen": [ASK, GOOD], "rejected": [ASK, GOOD, ASK, BAD]}, "only in their last turn"),
        (preferences, {"chosen": "A", "rejected": "B"}, "has no prompt"),
    ],
)
def test_mistakes_name_their_record(read, record, message):
    with pytest.raises(RotaError, match=f"record 1: .*{message}"):
        read(record)
