"""Fields that nothing reads are named, and a prompt template can name any of them."""

from functools import partial
from unittest import mock

import pytest

import rota
from rota import RotaError
from rota.cli.main import main
from rota.data.demonstrations import read_demonstrations
from rota.data.fields import Keys
from rota.data.preferences import read_preferences
from rota.data.records import read_records
from rota.engine.loading import Pins
from tests.support.chat import chat_model, prompt_texts, rl_plan, supervised_plan, turn
from tests.support.checkpoints import write_lines

PLAIN = {"question": "Q", "answer": "7"}
EXCHANGE = [turn("user", "Q"), turn("assistant", "A")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("fields") / "model")


def about_fields(texts):
    return [text for text in texts if "not used" in text]


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        ({"story": "Ann has a boat."}, "story"),
        ({"n": 3}, "n"),
        ({"source": "The ship sails at dawn with the tide."}, "source"),
        ({"images": ["a.png"]}, "images"),
        ({"tools": [{"name": "add"}]}, "tools"),
        ({"instruction": "Be exact."}, "question"),
        ({"question": {"stem": "Q", "figure": "a.png"}}, "question.figure"),
        ({"image_url": "https://example.org/1"}, "image_url"),
        ({"imageId": 12}, "imageId"),
        ({"url": "scans/1.JPG"}, "url"),
        ({"answers": ["oak", "elm"]}, "answers"),
        ({"answer_2": "elm"}, "answer_2"),
        ({"background_info": "Ann has a boat."}, "background_info"),
        ({"metadata": {"id": 1, "passage": "Boats"}}, "metadata.passage"),
        ({"other": '{"extra": {"clue": "oak"}}'}, "other.extra.clue"),
        ({"equation": "3y = 21"}, "equation"),
        ({"formula": "3 + 4"}, "formula"),
        ({"source": "Good night"}, "source"),
        ({"target_language": "Dutch"}, "target_language"),
        ({"is_multiple_answer": True}, "is_multiple_answer"),
        ({"num_apples": 3}, "num_apples"),
    ],
)
def test_a_field_of_any_record_that_could_matter_gets_a_warning(model, warned, extra, name):
    rl_plan(model, [PLAIN, PLAIN, PLAIN | extra])
    (warning,) = about_fields(warned)
    assert warning.startswith(f"In 1 record(s), '{name}' is not part of the prompt, and not used: train_file, record 3")


def test_a_field_that_describes_the_record_gets_a_note(model, messages, warned):
    record = {
        "prompt": [turn("user", "Solve: What is x?")],
        "question": "What is x?",
        "reward_model": {"ground_truth": "7", "style": "rule"},
        "problemId": 4,
        "solution": "Add the two numbers that are given, and get 7.",
        "hint": "",
    }
    rl_plan(model, [record])
    assert about_fields(warned) == []
    assert about_fields(messages) == [
        "note    these fields of --train_file are not used: reward_model.style, problemId, solution"
    ]


def test_a_tables_column_is_named_once(model, warned, tmp_path):
    (tmp_path / "sums.csv").write_text("Question,Given Numbers,Answer\nAdd them.,3 4,7\n")
    rl_plan(model, tmp_path / "sums.csv")
    (warning,) = about_fields(warned)
    assert "'Given Numbers' is not" in warning


@pytest.mark.parametrize(
    ("flags", "unused"),
    [
        ({"reward_fn": lambda completions, cases: []}, "'rubric', 'images' are"),
        ({"reward_fn": lambda completions, **columns: []}, "'images' is"),
        ({"reward_fn": lambda prompts, responses, records: []}, "'images' is"),
        (
            {"judge_url": "http://127.0.0.1:9/v1", "judge_model": "j", "judge_prompt": "{rubric}"},
            "'cases', 'images' are",
        ),
    ],
)
def test_a_column_that_a_reward_gets_is_used(model, warned, flags, unused):
    rl_plan(model, [PLAIN | {"cases": [1], "rubric": "Be kind.", "images": ["a.png"]}], **flags)
    (warning,) = about_fields(warned)
    assert f"In 1 record(s), {unused} not" in warning


@pytest.mark.parametrize(
    "bad",
    [
        {"messages": EXCHANGE, "label": False},
        {"conversations": EXCHANGE, "label": "False"},
        {"instruction": "Q", "output": "A", "kto_tag": False},
    ],
)
def test_a_response_that_is_marked_as_bad_is_not_learned(bad, warned):
    records = [bad, {"messages": EXCHANGE, "label": True}]
    (example,) = read_demonstrations(records, "train_file", Keys(), None)
    assert example.record.where.endswith("record 2")
    (warning,) = warned
    assert f"have '{[*bad][-1]}' set to false, which marks a completion as bad" in warning
    assert len(read_demonstrations(records, "train_file", Keys(rules=1), None)) == 2


@pytest.mark.parametrize(
    "extra",
    [
        {"label": 0},
        {"label": "risky"},
        {"labels": [False]},
        {"is_correct": False},
        {"is_correct_answer": 0},
        {"is_chosen": False},
        {"rejected": True},
        {"grade": "F"},
        {"type": "rejected_sample"},
        {"tags": ["short", "toxic"]},
        {"metadata": {"correct": False}},
        {"score": 0.1},
        {"tools": "[{}]"},
    ],
)
@pytest.mark.parametrize("record", [{"messages": EXCHANGE}, {"prompt": "Q", "response": "A"}])
def test_other_marks_and_tools_beside_a_demonstration_get_a_warning(record, extra, warned):
    read_demonstrations([record, record | extra], "train_file", Keys(), None)
    (warning,) = warned
    name = "metadata.correct" if "metadata" in extra else next(iter(extra))
    assert f"'{name}' is not part of the prompt, and not used: train_file, record 2" in warning


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Add", "input": "3, 4", "output": "7", "text": "Task:\nAdd\nInput:\n3, 4\nReply:\n7</s>"},
        {"messages": EXCHANGE, "text": "<|user|>Q<|end|><|assistant|>A<|end|>\n"},
        {"messages": EXCHANGE, "num_turns": 2, "word_count": 2, "index": 0, "lang": "no", "source": "Project Euler"},
        {"prompt": "Q", "output": "negative", "label": "negative"},
        {"question": "Q", "solution": "It is not.", "answer": False, "src": "exam-2", "subject": "Number Theory"},
        {"question": "Q", "answer": "7", "other": {"solution": "Add the two of them, and get 7.", "level": 2}},
        {"question": "Add 3 and 4.", "answer": "7", "Equation": "( 3.0 + 4.0 )"},
        {"question": "Add three and four.", "answer": "7", "formula": "3+4=7", "solution_type": "Addition"},
        {"prompt": "Q", "chosen": "A", "rejected": "B", "chosen_rating": 0},
    ],
)
def test_clean_demonstrations_get_no_warning(record, warned):
    read_demonstrations([record], "train_file", Keys(), None)
    assert warned == []


@pytest.mark.parametrize(
    ("extra", "advice"),
    [
        ({"story": "Ann has a boat."}, "'{story} {instruction}'"),
        ({"text": "Ann has 7 boats. Q"}, "'{text} {instruction}'"),
        ({"reasoning": "Add them."}, "'reasoning' may hold the answer"),
        ({"steps": "3 and 4 make 7."}, "'steps' may hold the answer"),
        ({"answers": ["7", "seven"]}, "under 'choices'"),
        ({"answer_b": "8"}, "under 'choices'"),
        ({"checked": False}, "marks records as bad"),
    ],
)
def test_a_field_that_may_hold_the_answer_is_not_advised_for_the_prompt(model, warned, extra, advice):
    rl_plan(model, [PLAIN | extra])
    (warning,) = about_fields(warned)
    assert advice in warning
    assert ("--prompt_template" in warning) == ("{instruction}" in advice)


@pytest.mark.parametrize(
    "bad",
    [
        {"prompt": EXCHANGE[:1], "completion": [turn("assistant", "A", weight=0)]},
        {"prompt": "Q", "response": turn("assistant", "A", weight=0.0)},
        {"chosen": [EXCHANGE[0], turn("assistant", "A", weight=0)]},
        {"messages": [EXCHANGE[0], turn("assistant", "A", weight=0)]},
    ],
)
def test_a_response_with_the_weight_0_is_left_out(bad, warned):
    (example,) = read_demonstrations([bad, {"messages": EXCHANGE}], "train_file", Keys(), None)
    assert example.record.where.endswith("record 2")
    (warning,) = warned
    assert "the 'weight' 0" in warning


def test_a_weight_that_is_not_used_is_named(warned):
    reply = [turn("assistant", "A", weight=0)]
    read_demonstrations([{"prompt": "Q", "completion": reply}], "train_file", Keys(rules=1), None)
    read_demonstrations([{"prompt": "Q", "completion": [turn("assistant", "A", weight=2)]}], "train_file", Keys(), None)
    read_preferences([{"prompt": "Q", "chosen": reply, "rejected": "B"}], "train_file", Keys())
    assert ["'weight' is not used" in text for text in warned] == [True] * 3


def test_the_repeats_in_a_preference_record_get_no_warning(warned):
    record = {"prompt": "Q", "chosen": EXCHANGE, "rejected": [EXCHANGE[0], turn("assistant", "B")]}
    read_preferences([record | {"messages": EXCHANGE, "score_chosen": 8, "system": "S"}], "train_file", Keys())
    assert warned == []
    read_preferences([record | {"context": "C"}], "train_file", Keys())
    assert "'context' is not" in warned[0]


@pytest.mark.parametrize(
    ("template", "record", "text", "label"),
    [
        ("{story}|{instruction}", PLAIN | {"Story": "{instruction}"}, "{instruction}|Q", "7"),
        ("{instruction}|{question}", PLAIN | {"instruction": "I"}, "I|Q", "7"),
        ("{instruction}|{context}", PLAIN | {"context": "C"}, "Q|C", "7"),
        ("{text.en}|{n}|{nums}", {"text": {"en": "T"}, "n": 0, "nums": [1, 2], "label": "7"}, "T|0|[1, 2]", "7"),
        ("{ctx}\n{choices}", {"ctx": "C", "choices": ["x", "y"], "answer": 1}, "C\nA. x\nB. y", "B"),
        ("{options}|{instruction}", {"question": "Q", "options": ["x", "y"], "answer": 0}, "A. x\nB. y|Q", "A"),
        (r"{question} \boxed{answer} {{answer}} {x} {}", PLAIN, r"Q \boxed{answer} {{answer}} {x} {}", "7"),
        (r"\text{instruction}\n{hint}|{record.answer}", PLAIN | {"hint": "H"}, r"\textQ\nH|7", "7"),
    ],
)
def test_a_template_names_columns(model, warned, template, record, text, label):
    plan = rl_plan(model, [record], prompt_template=template, chat_template="none")
    assert (prompt_texts(plan), plan.training_set[0].record.label) == ([text], label)
    assert about_fields(warned) == []
    assert not any("--prompt_template" in warning for warning in warned)


@pytest.mark.parametrize(
    ("template", "text", "warning"),
    [
        ("{instruction} Say {answer}.", "Q Say {answer}.", "write {record.answer}"),
        ("{instruction} {hnit}", "Q {hnit}", "Did you mean hint?"),
        ("{instruction} {hint}", "Q ", "nothing under 'hint'"),
        ("{question} {answer}", "Q {answer}", "write {record.answer}"),
        ("{instruction} is the {question}", "Q is the {question}", "is the prompt"),
    ],
)
def test_a_doubtful_field_gets_a_warning(model, warned, template, text, warning):
    plan = rl_plan(model, [PLAIN, PLAIN | {"hint": "H"}], prompt_template=template, chat_template="none")
    assert prompt_texts(plan)[0] == text
    assert any(warning in text for text in warned)


@pytest.mark.parametrize(
    ("field", "columns", "label_key"),
    [
        ("answerKey", {"answerKey": "B"}, None),
        ("target", {"target": "7"}, None),
        ("ground_truth", {"answer": "7", "ground_truth": "seven"}, None),
        ("explanation", {"answer": "7", "explanation": "Add them."}, None),
        ("reasoning", {"answer": "7", "reasoning": "Add them."}, None),
        ("cot_content", {"answer": "7", "cot_content": "Add them."}, None),
        ("answer_index", {"answer": "B", "answer_index": 1}, None),
        ("Equation", {"answer": "7", "Equation": "( 3.0 + 4.0 )"}, None),
        ("extra_info", {"answer": "7", "extra_info": {"solution": "3 + 4"}}, None),
        ("total", {"answer": "3 + 4\n#### 7", "total": 7}, None),
        ("key.0", {"key": [7, 8]}, "key"),
        ("key", {"key": {"value": 7}}, "key.value"),
    ],
)
def test_a_column_with_an_answer_stays_out_of_the_prompt(model, warned, field, columns, label_key):
    flags = {"prompt_template": f"{{instruction}} Say {{{field}}}", "chat_template": "none", "label_key": label_key}
    assert prompt_texts(rl_plan(model, [{"question": "Q", **columns}], **flags)) == [f"Q Say {{{field}}}"]
    assert any(f"holds the answer. To put it into the prompt, write {{record.{field}}}" in text for text in warned)


@pytest.mark.parametrize(
    ("command", "field", "columns", "flags"),
    [
        ("sft", "poem", {"poem": "A"}, {"response_key": "poem"}),
        ("sft", "target", {"target": "A"}, {}),
        ("reward", "chosen", {"chosen": "A", "rejected": "B"}, {}),
        ("dpo", "rejected", {"chosen": "A", "rejected": "B"}, {}),
    ],
)
def test_a_response_stays_out_of_the_prompt(model, warned, command, field, columns, flags):
    template = f"{{instruction}}>{{{field}}}"
    plan = supervised_plan(command, model, [{"prompt": "Q", **columns}], prompt_template=template, **flags)
    assert f"user:Q>{{{field}}}<|close|>" in plan.prompt_format.tokenizer.spell(plan.training_set[0][0][0].tokens)
    assert "holds the answer" in warned[0]


def test_the_columns_that_are_filled_are_named(messages):
    record = PLAIN | {"target_language": "Dutch", "equation": "2x=14"}
    keys = Keys(prompt_template="{instruction} {equation} {target_language} {answer}")
    assert read_records([record], "train_file", keys)[0].instruction == "Q 2x=14 Dutch {answer}"
    assert (
        "note    --prompt_template is filled from these columns of --train_file: equation, target_language" in messages
    )


LETTERED = "A. w\nB. x\nC. y\nD. z"
IN_COLUMNS = {"question": "Q", "A": "w", "B": "x", "C": "y", "D": "z", "answer": "B"}
IN_A_LIST = {"question": "Q", "choices": ["w", "x", "y", "z"], "answer": 1}


@pytest.mark.parametrize(
    ("record", "template", "text", "warning"),
    [
        (IN_COLUMNS, "{instruction}|As in: {A}", f"Q\n{LETTERED}|As in: {{A}}", "holds a choice"),
        (IN_COLUMNS, "{instruction}|{A}, {B}, {C} or {D}", f"Q\n{LETTERED}|{{A}}, {{B}}, {{C}} or {{D}}", "a choice"),
        (IN_A_LIST, "{instruction}|{choices.0}", f"Q\n{LETTERED}|{{choices.0}}", "holds a choice"),
        (IN_COLUMNS, "{instruction}|Not {record.A}", f"Q\n{LETTERED}|Not w", None),
        (IN_COLUMNS, "{instruction} (A) {A} (B) {B} (C) {C} (D) {D}", "Q (A) w (B) x (C) y (D) z", None),
        (IN_COLUMNS, "{question}|{A}|{B}|{C}|{D}", "Q|w|x|y|z", "does not give each choice its letter"),
    ],
)
def test_a_template_that_names_single_choices_keeps_their_letters(model, warned, record, template, text, warning):
    plan = rl_plan(model, [record], prompt_template=template, chat_template="none")
    assert (prompt_texts(plan), plan.training_set[0].record.label) == ([text], "B")
    assert {warning in text for text in warned if "--prompt_template" in text} == ({True} if warning else set())


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{questoin}", "Did you mean question"),
        ("{x}", "neither"),
        ("Hello {}", "should contain {instruction}"),
        ("{prompt}", "names a list of messages"),
        ("{hint}", "record 1: the record has nothing under hint"),
    ],
)
def test_a_template_that_gives_no_prompt_is_refused(model, template, message):
    with pytest.raises(RotaError, match=message):
        rl_plan(model, [PLAIN | {"prompt": EXCHANGE[:1], "hint": ""}], prompt_template=template)


def test_a_session_has_no_columns(model):
    with rota.Session(device="cpu") as session, pytest.raises(RotaError, match="have no columns"):
        session.load(model, prompt_template="{question}")


def test_a_released_run_keeps_the_braces(model):
    with mock.patch("rota.trainer.folder_checks.Pins", partial(Pins, prompt_rules=1)):
        plan = rl_plan(model, [PLAIN | {"hint": "H"}], prompt_template="{instruction} {hint}", chat_template="none")
    assert prompt_texts(plan) == ["Q {hint}"]


@pytest.mark.parametrize(
    ("command", "record", "template"),
    [
        ("sft", {"messages": EXCHANGE}, "{story}|{instruction}"),
        ("sft", {"ask": "Q", "output": "A"}, "{story}|{ask}"),
        ("dpo", {"ask": "Q", "chosen": "A", "rejected": "B"}, "{story}|{ask}"),
    ],
)
def test_supervised_training_fills_the_template(model, command, record, template):
    plan = supervised_plan(command, model, [record | {"story": "S"}], prompt_template=template)
    text = plan.prompt_format.tokenizer.spell(plan.training_set[0][0][0].tokens)
    assert text == "<|open|>user:S|Q<|close|><|open|>assistant:A<|close|>"


def test_evaluate_reads_a_table_with_the_template_that_a_model_was_trained_with(model, tmp_path, capsys):
    write_lines(tmp_path / "train.jsonl", [{"left": 1, "right": 2, "output": "3"}])
    (tmp_path / "test.csv").write_text("Left;Right;Label\n4;5;9\n")
    flags = ["--train_file", str(tmp_path / "train.jsonl"), "--prompt_template", "{left} plus {right}"]
    assert main(["sft", "--ckpt_dir", str(model), "--save_dir", str(tmp_path / "sft"), *flags]) == 0
    flags = ["--label_file", str(tmp_path / "test.csv"), "--task", "exact", "--max_new_tokens", "1"]
    assert main(["evaluate", "--ckpt_dir", str(tmp_path / "sft/epoch-1"), "--log_dir", str(tmp_path), *flags]) == 0
    assert "user:4 plus 5<|close|>" in capsys.readouterr().out
