import json

import pytest

from rota import RotaError
from rota.data.demonstrations import read_demonstrations
from rota.data.fields import Keys
from rota.data.preferences import read_preferences

ASK, GOOD, BAD = (
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "A"},
    {"role": "assistant", "content": "B"},
)


def demonstrations(*records, key=None):
    return read_demonstrations(list(records), "train_file", Keys(), key)


def preferences(*records):
    return read_preferences(list(records), "train_file", Keys())


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Q", "output": "A", "label": "7"},
        {"instruction": "Q", "output": ["A"]},
        {"Prompt": "Q", "Completion": "A"},
        {"question": "Q", "answer": "A"},
        {"prompt": [ASK], "completion": [GOOD]},
        {"messages": [ASK, GOOD]},
        {"messages": json.dumps([ASK, GOOD])},
        {"problem": "Q", "solution": "A", "answer": "7"},
        {"prompt": "Q", "chosen": [ASK, GOOD]},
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


def test_a_conversation_keeps_its_system_field_its_opening_and_its_weights():
    (example,) = demonstrations({"system": "S", "messages": [ASK, BAD | {"weight": 0}, ASK, GOOD]})
    assert (example.record.history, example.sides) == (({"role": "system", "content": "S"}, ASK, BAD), (["A"],))
    for read in preferences, demonstrations:
        (example,) = read({"prompt": [ASK], "chosen": [BAD, ASK, GOOD], "rejected": [BAD, ASK, BAD]})
        assert (example.record.history, example.sides[0]) == ((ASK, BAD), ["A"])


def test_a_choice_is_learned_as_its_letter():
    assert demonstrations({"question": "Q", "choices": ["x", "y"], "answer": 1})[0].sides == (["B"],)


@pytest.mark.parametrize(
    ("record", "count", "warning"),
    [
        ({"instruction": "Q", "output": "", "answer": "7"}, 1, "nothing under 'output'"),
        ({"instruction": "Q", "output": "A", "context": "C"}, 2, "'context' is not part of the prompt"),
        ({"instruction": "Q", "output": '["A", "B"]'}, 2, "looks like a list"),
        ({"prompt": "Q", "completion": "B", "label": False}, 1, "marks a completion as bad"),
        ({"messages": [ASK, GOOD], "completion": "B"}, 2, "learned in place of 'completion'"),
        ({"question": "Q", "response": "A", "system_prompt": "S"}, 2, "'system_prompt' is not part of the prompt"),
        ({"messages": [ASK, BAD, GOOD]}, 2, "follows no user's"),
        ({"prompt": [ASK, BAD], "completion": "A"}, 2, "ends in the assistant's turn"),
    ],
)
def test_what_is_left_out_or_assumed_is_said(messages, record, count, warning):
    assert len(demonstrations({"instruction": "Q", "output": "A", "context": ""}, record)) == count
    (line,) = messages
    assert warning in line
    assert "record 2" in line


def test_the_response_key_wins():
    assert demonstrations({"prompt": "Q", "output": "B", "best": 7}, key="best")[0].sides == (["7"],)


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Q", "chosen": ["A"], "rejected": ["B", "A"]},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"chosen": json.dumps([ASK, GOOD]), "rejected": json.dumps([ASK, BAD])},
        {"prompt": "Q", "chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}},
        {"conversations": [{"from": "human", "value": "Q"}], "chosen": GOOD, "rejected": BAD},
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


def test_a_record_without_a_rejected_response_is_named_and_left_out(messages):
    pair = {"instruction": "Q", "chosen": ["A"], "rejected": ["B"]}
    assert len(preferences(pair, pair | {"rejected": []}, pair | {"rejected": ""})) == 1
    assert "record 2" in messages[0]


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
        (preferences, {"query": "Q", "chosen": "It is A", "rejected": "It is B"}, "has no prompt.*--prompt_key"),
        (preferences, {"prompt": "", "chosen": "It is A", "rejected": "It is B"}, "has no prompt"),
    ],
)
def test_mistakes_name_their_record(read, record, message):
    with pytest.raises(RotaError, match=f"record 1: .*{message}"):
        read(record)
