"""Messages in their several forms, prefilled turns, the ends of turns, and benchmarks as their authors publish them."""

import json
from functools import partial
from unittest import mock

import numpy as np
import pandas
import pytest

import rota
from rota import RotaError
from rota.data.demonstrations import read_demonstrations
from rota.data.fields import Keys
from rota.data.records import read_records
from rota.data.unused_fields import report_unused_fields
from rota.engine.loading import Pins
from tests.support.chat import (
    CLOSE,
    OTHER,
    byte_tokenizer,
    chat_model,
    prompt_texts,
    rl_plan,
    supervised_plan,
    template,
    turn,
)

SYSTEM = turn("system", "Don't guess.")
ASK = turn("user", "Q")
RELEASED = Keys(rules=1)


def read(fields, keys=None):
    (record,) = read_records([fields], "train_file", keys)
    report_unused_fields([record], "train_file")
    return record


@pytest.mark.parametrize("key", ["prompt", "question", "instruction", "messages", "conversations"])
@pytest.mark.parametrize("write", [json.dumps, partial(json.dumps, indent=1), repr, np.array])
def test_messages_that_are_written_as_text_are_messages(tmp_path, key, write):
    pandas.DataFrame({key: [write([SYSTEM, ASK])], "answer": [3]}).to_csv(tmp_path / "data.csv", index=False)
    (record,) = read_records(str(tmp_path / "data.csv"), "train_file")
    assert (record.turns, record.is_conversation, record.label) == ([SYSTEM, ASK], True, "3")


def test_other_lists_stay_text_and_broken_messages_are_named(warned):
    flights = '[{"from": "Oslo", "to": "Bern"}]'
    assert read({"prompt": flights}).instruction == flights
    assert read({"prompt": json.dumps([ASK])}, RELEASED).instruction == json.dumps([ASK])
    warned.clear()
    read({"prompt": f"[{SYSTEM} ... {ASK}]"})  # as NumPy shortens a long array
    assert "looks like a list of messages" in warned[0]


def test_messages_under_prompt_win_over_the_instruction_that_they_were_made_from():
    fields = {"instruction": "Q", "prompt": [SYSTEM, turn("user", "Solve: Q")]}
    assert read(fields).turns == fields["prompt"]
    assert read(fields | {"messages": [turn("user", "R")]}).turns == fields["prompt"]
    assert read(fields, RELEASED).turns == [ASK]


@pytest.mark.parametrize(
    ("others", "instruction"),
    [
        ({"prompt": [turn("user", "Solve it.")]}, "Q"),
        ({"prompt": json.dumps([turn("user", "Solve it.")])}, "Q"),
        ({"prompt": [turn("user", "Solve it.")], "messages": [turn("user", "R")]}, "Q"),
        ({"prompt": [turn("user", "Solve it."), turn("assistant", "Q")]}, "Q"),
        ({"prompt": [SYSTEM]}, "Q"),
        ({"prompt": [ASK], "input": "2 and 3"}, "Q\n\n2 and 3"),
    ],
)
def test_an_instruction_wins_over_messages_that_lack_it(others, instruction, warned):
    assert read({"instruction": "Q", **others}).turns == [turn("user", instruction)]
    assert "'instruction' is taken, and --prompt_key chooses" in warned[0]


def test_a_text_that_spells_messages_but_no_prompt_stays_text(warned):
    text = json.dumps([ASK, SYSTEM])
    assert read({"instruction": text}).instruction == text
    assert "is read as one text" in warned[0]


@pytest.mark.parametrize(
    "prompt",
    ["Q\na) Red fox\nb) hen", "Q [A] red  fox [B] hen", "Q\nA - Red fox\nB - hen", "Q\n**A** Red fox\n**B** hen"],
)
@pytest.mark.parametrize("choices", [["Red fox", "hen"], ["(A)Red fox", "(B)hen"]])
def test_choices_that_the_prompt_shows_are_not_repeated(prompt, choices, warned):
    record = read({"prompt": [turn("user", prompt)], "choices": choices, "answer": 1})
    assert (record.instruction, record.label, warned) == (prompt, "B", [])


@pytest.mark.parametrize(
    "prompt",
    [
        "Q\n- 6\n- 8",
        "Q 1. 6 2. 8",
        "Which is less?\n6) 3/4\n8) 1/2",
        "Let a = 6 and b = 8. What is the least?",
        "Which is even?\na) 61\nb) 85",
        "Which numerator is less?\na) 6/7\nb) 8/9",
    ],
)
@pytest.mark.parametrize(("answer", "label"), [(1, "B"), ("B", "B"), ("8", "8")])
def test_choices_that_are_shown_without_their_letters_are_added(prompt, answer, label, warned):
    record = read({"question": prompt, "choices": ["6", "8"], "answer": answer})
    assert (record.instruction, record.label, warned) == (f"{prompt}\nA. 6\nB. 8", label, [])


@pytest.mark.parametrize("prompt", ["Option A is fox\nOption B: hen", "A. fox (a mammal) B. hen (a bird)"])
@pytest.mark.parametrize("keys", [Keys(), RELEASED])
def test_choices_with_their_letters_in_running_text_are_not_repeated(prompt, keys):
    assert read({"question": prompt, "choices": ["fox", "hen"], "answer": 1}, keys).instruction == prompt


def test_choices_that_a_question_only_mentions_get_their_letters():
    question = "Under plan B. is it 3 or 5?"
    assert read({"question": question, "choices": [3, 5]}).instruction == f"{question}\nA. 3\nB. 5"


@pytest.mark.parametrize(
    ("fields", "instruction", "label"),
    [
        ({"question": {"stem": "Q", "choices": [{"label": "1", "text": "x"}]}, "answerKey": "1"}, "Q\nA. x", "A"),
        ({"question_stem": "Q", "choices": {"label": ["A"], "text": ["x"]}, "answerKey": "A"}, "Q\nA. x", "A"),
        ({"input": "Q", "target": "(C)"}, "Q", "(C)"),
        ({"conversations": [{"from": "human", "value": "Q"}], "answer": "2"}, "Q", "2"),
        (
            {"messages": [turn("user", [{"type": "text", "value": "Q"}, {"type": "input_text", "text": "R"}])]},
            "QR",
            None,
        ),
    ],
)
def test_the_publishers_forms(fields, instruction, label, warned):
    record = read(fields)
    assert (record.instruction, record.label, warned) == (instruction, label, [])


def test_mmlus_own_files_have_no_header(tmp_path):
    file = tmp_path / "law_test.csv"
    file.write_text('"Who, if anyone,\npays?",no one,problem,1,2,D\nWhat is asked?,answer,question,x,y,B\n')
    records = read_records(str(file), "train_file")
    assert [(record.instruction, record.label, record.where[-6:]) for record in records] == [
        ("Who, if anyone,\npays?\nA. no one\nB. problem\nC. 1\nD. 2", "D", "line 1"),
        ("What is asked?\nA. answer\nB. question\nC. x\nD. y", "B", "line 3"),
    ]
    file.write_text("Which?;w;x;y;z; C;\n ;;\n")  # as a spreadsheet saves it again
    assert [record.label for record in read_records(str(file), "train_file")] == ["C"]
    file.write_text("question,answer,A,B,C,D\nWhich?,A,D,C,B,A\n")
    assert [record.instruction for record in read_records(str(file), "train_file")] == [
        "Which?\nA. D\nB. C\nC. B\nD. A"
    ]
    file.write_text("input,target\nQ,7\n")
    assert [(record.instruction, record.label) for record in read_records(str(file), "train_file")] == [("Q", "7")]


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        (turn("user", [{"type": "image_url", "value": "a.png"}, {"type": "text", "text": "Q"}]), "no images"),
        ({"from": "function_call", "value": "{}"}, "a tool call should have a name"),
        (turn("assistant", "", function_call={"name": "f"}), "should have a user's turn and then the assistant's"),
    ],
)
def test_images_and_tool_calls_that_make_no_sense_are_refused(message, problem):
    with pytest.raises(RotaError, match=f"record 1: .*{problem}"):
        read_demonstrations([{"messages": [message, ASK, turn("assistant", "A")]}], "train_file", Keys(), None)


@pytest.mark.parametrize("assistant", ["{{ m.content }}", "<think></think>{{ m.content | trim }}"])
def test_a_prefilled_turn_is_named_or_continued_as_transformers_does(tmp_path, warned, assistant):
    model = chat_model(tmp_path / "model", template(assistant))
    prompt = [ASK, turn("assistant", "First, ")]
    records = [{"prompt": prompt, "label": "1"}]
    assert prompt_texts(rl_plan(model, records)) == ["<|open|>user:Q<|close|><|open|>assistant:"]
    assert any("--continue_final_message" in text and "record 1" in text for text in warned)
    warned.clear()
    theirs = byte_tokenizer(template(assistant)).apply_chat_template(prompt, continue_final_message=True)["input_ids"]
    assert rl_plan(model, records, continue_final_message=True).training_set[0].ids == theirs
    assert not any("assistant's turn" in text for text in warned)
    with rota.Session(device="cpu") as session:
        policy = session.load(model, trainable=False, continue_final_message=True)
        assert policy.sample([prompt], max_new_tokens=1)[0].prompt_ids == theirs


def test_a_prefill_may_continue_the_reasoning_that_the_template_opens(tmp_path):
    model = chat_model(tmp_path / "model", template("{{ m.content.split('</think>')[-1] }}", "<think>\n"))
    records = [{"prompt": [ASK, turn("assistant", "<think>\nHm")], "label": "1"}]
    plan = rl_plan(model, records, continue_final_message=True)
    assert prompt_texts(plan) == ["<|open|>user:Q<|close|><|open|>assistant:<think>\nHm"]
    assert plan.training_set[0].open_reasoning == "<think>"


def test_only_what_follows_a_prefill_is_learned(tmp_path):
    records = [{"prompt": [ASK, turn("assistant", "It is")], "completion": " 7"}]
    plan = supervised_plan("sft", chat_model(tmp_path / "model"), records, continue_final_message=True)
    ((text,),) = plan.training_set[0]
    spell = plan.prompt_format.tokenizer.spell
    assert spell(text.prompt_ids).endswith("assistant:It is")
    assert spell(text.response_ids) == " 7<|close|>"


def test_a_response_stops_at_the_token_that_ends_a_turn(tmp_path, warned):
    model = chat_model(tmp_path / "model", template(closing="<|other|>{{ '\\n' }}"))
    records = [{"prompt": "Q", "label": "1"}]
    assert rl_plan(model, records).stop_ids == {CLOSE, OTHER}
    with rota.Session(device="cpu") as session:
        assert session.load(model, trainable=False).stop_ids == {CLOSE, OTHER}
    assert not any("--stop" in text for text in warned)
    with mock.patch("rota.trainer.folder_checks.Pins", partial(Pins, prompt_rules=1)):
        assert rl_plan(model, records).stop_ids == {CLOSE}


def test_a_turn_that_ends_in_plain_text_is_named(tmp_path, warned):
    model = chat_model(tmp_path / "model", template(closing="[END]"))
    assert rl_plan(model, [{"prompt": "Q", "label": "1"}]).stop_ids == {CLOSE}
    assert any("'[END]'" in text and "--stop" in text for text in warned)


def saved_by_pandas(folder, **columns):
    pandas.DataFrame({name: [value] for name, value in columns.items()}).to_csv(folder / "data.csv", index=False)
    return str(folder / "data.csv")


TEXTS = ["it's 'a' 'b'", "array(1, dtype=int)", "x " * 40 + "y"]


@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        (TEXTS, 1),
        (TEXTS, 1.0),
        (json.dumps(TEXTS), 1),
        (np.array(TEXTS, dtype=object), 1),
        (np.array(TEXTS), "B"),
        ({"text": np.array(TEXTS, dtype=object), "label": np.array(["1", "2", "3"])}, 2),
    ],
)
def test_choices_in_a_cell_get_their_letters(tmp_path, warned, choices, answer):
    file = saved_by_pandas(tmp_path, question="Q", choices=choices, answer=answer)
    (record,) = read_records(file, "train_file")
    assert (record.instruction, record.label, warned) == ("Q\nA. {}\nB. {}\nC. {}".format(*TEXTS), "B", [])
    (record,) = read_records(file, "train_file", RELEASED)
    assert (record.instruction, record.label) == (f"Q\n{choices}", str(answer))


@pytest.mark.parametrize(
    ("choices", "lines", "label", "warning"),
    [
        ("[ 1 -2]", "A. 1\nB. -2", "B", "also another choice's text"),
        ("['x' ... 'y']", "['x' ... 'y']", "1", "look like a list"),
        ("[1] x [2] y", "[1] x [2] y", "1", None),
    ],
)
def test_doubtful_choices_in_a_cell(warned, choices, lines, label, warning):
    record = read({"question": "Q", "choices": choices, "answer": "1"})
    assert (record.instruction, record.label) == (f"Q\n{lines}", label)
    assert [warning in text for text in warned] == ([True] if warning else [])


def test_a_dot_reaches_into_an_object_in_a_cell(tmp_path):
    file = saved_by_pandas(tmp_path, prompt="Q", reward_model={"ground_truth": "9", "style": "rule"}, more={"gold": 4})
    (record,) = read_records(file, "train_file")
    assert (record.label, record.fields["more"]) == ("9", "{'gold': 4}")
    assert read_records(file, "train_file", Keys(label_key="more.gold"))[0].label == "4"
    assert read_records(file, "train_file", RELEASED)[0].label is None


@pytest.mark.parametrize(("name", "start"), [("a.xml", ""), ("a.dat", '<?xml version="1.0"?>\n')])
def test_xml_is_to_be_converted(tmp_path, name, start):
    (tmp_path / name).write_text(f"{start}<set>\n<item>Q</item>\n</set>\n")
    with pytest.raises(RotaError, match=r"is XML or HTML, .* Convert it to JSON Lines or CSV\.$"):
        read_records(str(tmp_path / name), "train_file")


@pytest.mark.parametrize(
    ("parts", "warning"),
    [
        ([{"type": "input", "text": "Q"}], None),
        ([{"type": "text", "text": "Q", "image": None}], None),  # as Arrow fills in the keys of other parts
        ([{"type": "text", "text": "Q", "image": "a.png"}], "part whose 'image' is not used"),
        ([{"text": "Q", "audio_url": {"url": "a.wav"}}], "part whose 'audio_url' is not used"),
        ([{"type": "image", "text": ""}, {"type": "text", "text": "Q"}], "part of the type 'image'"),
    ],
)
def test_a_part_with_a_text_loads_and_what_it_loses_is_named(parts, warning, warned):
    record = read({"prompt": [turn("user", parts)]})
    conversation = {"messages": [turn("user", parts), turn("assistant", "A")]}
    (example,) = read_demonstrations([conversation], "train_file", Keys(), None)
    assert record.turns == example.record.turns == [ASK]
    assert [warning in text for text in warned] == ([True, True] if warning else [])


@pytest.mark.parametrize(("role", "warns"), [("observation", False), ("function_call", True)])
def test_the_turns_of_a_tool_may_be_in_a_prompts_history(role, warns, warned):
    prompt = [turn("user", "P"), turn(role, "7"), ASK]
    assert read({"prompt": prompt}).turns == prompt
    assert ["not as a tool call" in text for text in warned] == [True] * warns
    messages = [prompt[0], turn(role, "7", weight=0), ASK, turn("assistant", "A")]
    (example,) = read_demonstrations([{"messages": messages}], "train_file", Keys(), None)
    assert example.record.turns == prompt
