"""Tools: describing them, finding their calls, running them, and learning to call them."""

import asyncio
import functools
import json
import time

import pytest
from transformers.utils import get_json_schema

import rota
from rota import RotaError
from rota.cli.main import main
from rota.config.groups.episodes import EpisodeFlags
from rota.data.prompts import PromptFormat, encode_prompts
from rota.data.records import Record
from rota.environments.rules import make_rules
from rota.environments.runner import EpisodeRunner
from rota.environments.tool_calls import CallParser, ToolCall
from rota.environments.tools import tool_schemas, warn_if_all_calls_fail
from rota.parallel.group import Group
from rota.trajectory import Episode
from tests.support.chat import CLOSE, byte_tokenizer, chat_model, supervised_plan, template, turn, wrapped
from tests.support.checkpoints import write_lines
from tests.support.environments import TOOL_TEMPLATE, add, tool_conversation
from tests.support.runs import rollouts

CALL = '{"name": "add", "arguments": {"a": 2, "b": 3}}'
ADD = ToolCall("add", {"a": 2, "b": 3})
SCHEMAS = [get_json_schema(add)]


def tokenizer():
    return wrapped(byte_tokenizer())


@pytest.mark.parametrize(
    ("model_type", "text", "calls"),
    [
        ("granite", f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", [ADD, ADD]),
        ("llama", '{"name": "add", "parameters": {"a": 2, "b": 3}}', [ADD]),
        ("mistral", f"[TOOL_CALLS][{CALL}]", [ADD]),
        (None, json.dumps({"name": "add", "arguments": '{"a": 2, "b": 3}'}), [ADD]),
        (None, f"<think>Maybe {CALL}</think>It is 5.", []),
        (None, '<tool_call>{"name": "now"}</tool_call>', [ToolCall("now", {})]),
        (None, 'It is {"name": "five"} or {', []),
        ("qwen3", f"<think>Hm</think>\n<tool_call>\n{CALL}\n</tool_call>", [ADD]),
        ("qwen3", "It is 5.", []),
        (
            "qwen3_5",
            "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>\n"
            "</tool_call>",
            [ADD],
        ),
    ],
)
def test_calls_are_found_in_each_familys_form(model_type, text, calls):
    parsed = CallParser(tokenizer(), model_type, SCHEMAS).parse(text, "<|im_start|>assistant\n")
    assert (list(parsed.calls), parsed.is_malformed) == (calls, False)


@pytest.mark.parametrize("model_type", [None, "qwen3"])
@pytest.mark.parametrize(
    "inside", ['{"name": "add", "arguments": {"a": }', '{"name": 3, "arguments": {}}', CALL.replace("2", "NaN"), "[1]"]
)
def test_a_call_that_cannot_be_read_is_malformed(model_type, inside):
    assert CallParser(tokenizer(), model_type, SCHEMAS).parse(f"<tool_call>{inside}</tool_call>", "").is_malformed


@pytest.mark.parametrize("text", [f"<tool_call>{CALL}</tool_call><tool_call>{{", '{"name": "add", "parameters": {"a"'])
def test_a_broken_call_is_neither_dropped_nor_taken_for_the_answer(text):
    assert CallParser(tokenizer(), None, SCHEMAS).parse(text, "").is_malformed


def answer_to(text, *tools, **flags):
    """Give a runner one turn of the policy, and return the text that comes back."""
    form = PromptFormat(tokenizer(), TOOL_TEMPLATE).with_tools(tool_schemas(tools))
    rules = make_rules(EpisodeFlags(tools=tools, **flags), {"env": [], "tools": tools}, form, None, [CLOSE], 99, 999)
    (prompt,) = encode_prompts([Record("Hi", None, {}, "record 1")], form, 999, 99)
    runner = EpisodeRunner([(prompt, 0)], rules, [CLOSE], Group())
    with runner.playing():
        runner.submit(0, [*form.tokenizer.encode_bare(text), CLOSE])
        next_turn = runner.collect(block=True)[0]
    return next_turn and form.tokenizer.spell(next_turn.tokens).removesuffix("<|close|><|open|>assistant:")


async def look_up(seconds: float) -> dict:
    """Wait, and return an object.

    Args:
        seconds: How long to wait.
    """
    await asyncio.sleep(seconds)
    return {"found": True}


def sleep(seconds: float) -> None:
    """Wait.

    Args:
        seconds: How long to wait.
    """
    time.sleep(seconds)


@pytest.mark.parametrize(
    ("text", "result"),
    [
        (CALL, "5"),
        (CALL * 2, "5<|close|><|open|>tool:5"),
        (CALL.replace("3", '"3"'), "Error: TypeError: unsupported operand type(s) for +: 'int' and 'str'"),
        (CALL.replace('"b"', '"c"'), "Error: TypeError: add() got an unexpected keyword argument 'c'"),
        (CALL.replace("add", "rm"), "Error: there is no tool rm. The tools are add, look_up, sleep."),
        ("<tool_call>add(2, 3)", "Error: the tool call cannot be read. Write it in the form that was shown."),
        ('{"name": "look_up", "arguments": {"seconds": 0}}', '{"found": true}'),
        ('{"name": "look_up", "arguments": {"seconds": 30}}', "Error: the tool took longer than 0.5 s."),
        ('{"name": "sleep", "arguments": {"seconds": 3}}', "Error: the tool took longer than 0.5 s."),
    ],
)
def test_a_tools_result_or_its_error_goes_back_to_the_model(text, result):
    assert answer_to(text, add, look_up, sleep, reward_timeout=0.5) == f"<|open|>tool:{result}"


@pytest.mark.parametrize("slow", ["look_up", "sleep"])
def test_a_timeout_keeps_the_earlier_results_and_makes_no_later_call(slow):
    made = []

    @functools.wraps(add)
    def noted(a, b):
        made.append(a)
        return add(a, b)

    text = CALL + json.dumps({"name": slow, "arguments": {"seconds": 1}}) + CALL
    first, second, third = answer_to(text, noted, look_up, sleep, reward_timeout=0.3).split("<|close|>")
    time.sleep(1)
    assert (first, made) == ("<|open|>tool:5", [2])
    assert "took longer" in second
    assert "was not made" in third


def test_tools_that_always_fail_are_reported(warned):
    error = {"role": "tool", "content": "Error: gone", "error": True}
    for last in {"role": "tool", "content": "5"}, error:
        warn_if_all_calls_fail([Episode(None, [error] * 7 + [last], [], [], "done")])
    assert warned == ["All 8 tool calls have failed, the first with 'Error: gone'."]


def test_a_turn_without_a_call_ends_the_episode():
    assert answer_to("It is 5.", add) is None


@pytest.mark.parametrize(
    ("tools", "chat_template", "problem"),
    [
        ([lambda a: a], TOOL_TEMPLATE, "cannot be described to the model"),
        ([add, add], TOOL_TEMPLATE, "two functions called add"),
        ([add], template(), "this one never mentions them"),
        ([add], "{{ tools }}" + template(), "does not write tool calls"),
        ([add], TOOL_TEMPLATE.replace("call.function | tojson", "call.function.arguments.text"), "nor Rota can parse"),
    ],
)
def test_tools_that_cannot_work_are_refused_before_training(train, tmp_path, tools, chat_template, problem):
    with pytest.raises(RotaError, match=problem):
        train(actor_ckpt_dir=chat_model(tmp_path / "model", chat_template), tools=tools)


OPENAI_CALL = {"id": "x1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}
FORMS = {
    "transformers": {"messages": tool_conversation(), "tools": SCHEMAS},
    "text": {"messages": json.dumps(tool_conversation()), "tools": json.dumps(SCHEMAS)},
    "trl": {"prompt": tool_conversation()[:1], "completion": tool_conversation()[1:], "tools": SCHEMAS},
    "openai": {
        "messages": [
            turn("user", "2+3", tool_calls=None),
            turn("assistant", None, tool_calls=[OPENAI_CALL]),
            turn("tool", 5, tool_call_id="x1"),
            turn("assistant", "It is 5"),
        ],
        "tools": SCHEMAS,
    },
    "sharegpt": {
        "conversations": [
            {"from": role, "value": value}
            for role, value in [("human", "2+3"), ("function_call", CALL), ("observation", "5"), ("gpt", "It is 5")]
        ],
        "tools": json.dumps([SCHEMAS[0]["function"]]),
    },
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("tools") / "model", TOOL_TEMPLATE)


@pytest.mark.parametrize("form", FORMS)
def test_sft_learns_a_conversation_with_calls_in_one_pass(model, form, warned):
    (((trajectory,),),) = supervised_plan("sft", model, [FORMS[form]]).training_set
    theirs = byte_tokenizer(TOOL_TEMPLATE)
    assert trajectory.tokens == theirs.apply_chat_template(tool_conversation(), tools=SCHEMAS)["input_ids"]
    assert theirs.decode(trajectory.actions) == f"<tool_call>{CALL}</tool_call><|close|>It is 5<|close|>"
    assert not warned


def test_a_turn_of_weight_0_is_read_but_not_learned(model):
    question, call, result, answer = tool_conversation()
    plan = supervised_plan("sft", model, [{"messages": [question, call | {"weight": 0}, result, answer]}])
    assert byte_tokenizer().decode(plan.training_set[0][0][0].actions) == "It is 5<|close|>"


@pytest.mark.parametrize(("prompt_key", "response_key"), [("messages", "response"), ("prompt", "completion")])
def test_a_text_may_be_the_response_to_a_tools_result(model, prompt_key, response_key):
    question, call, result, _ = tool_conversation()
    record = {prompt_key: [question, call, result | {"content": [2, 3]}], response_key: "It is 5"}
    (((trajectory,),),) = supervised_plan("sft", model, [record]).training_set
    assert byte_tokenizer().decode(trajectory.actions) == "It is 5<|close|>"
    assert "tool:[2, 3]" in byte_tokenizer().decode(trajectory.tokens)


def test_a_conversation_without_calls_is_offered_its_tools_too(model):
    plan = supervised_plan(
        "sft", model, [{"messages": [turn("user", "Hi"), turn("assistant", "Yes")], "tools": SCHEMAS}]
    )
    assert byte_tokenizer().decode(plan.training_set[0][0][0].tokens).startswith("[add]")


@pytest.mark.parametrize(
    ("record", "chat_template", "problem"),
    [
        (FORMS["trl"], template(), "does not write tool calls"),
        (FORMS["trl"] | {"tools": "add"}, TOOL_TEMPLATE, "'tools' should be a list of JSON schemas"),
        ({"messages": [turn("user", "a"), turn("function_call", "add(2)")]}, TOOL_TEMPLATE, "a name and an object"),
        ({"messages": [*tool_conversation(), turn("tool", "6")]}, TOOL_TEMPLATE, "follows no call"),
        ({"messages": tool_conversation()[1:]}, TOOL_TEMPLATE, "should have a user's turn"),
    ],
)
def test_a_conversation_that_cannot_be_learned_is_named(tmp_path, record, chat_template, problem):
    with pytest.raises(RotaError, match=f"record 1: .*{problem}"):
        supervised_plan("sft", chat_model(tmp_path / "model", chat_template), [record])


def test_a_model_that_sft_has_taught_calls_its_tool_in_every_command(model, tmp_path, train):
    data = write_lines(tmp_path / "calls.jsonl", [FORMS["transformers"]] * 150)
    flags = ["--lora_rank=0", "--lr=1e-2", "--max_batch_size=1", "--epochs=1", "--save_every=150", "--device=cpu"]
    assert main(["sft", f"--ckpt_dir={model}", f"--train_file={data}", f"--save_dir={tmp_path}/sft", *flags]) == 0
    taught = tmp_path / "sft/epoch-1"
    with rota.Session(device="cpu") as session:
        (trajectory,) = session.load(taught).sample(["2+3"], tools=[add], temperature=0)
    expected = byte_tokenizer(TOOL_TEMPLATE).apply_chat_template(tool_conversation(), tools=SCHEMAS)["input_ids"]
    assert (trajectory.tokens, trajectory.text, trajectory.finished) == (expected, "It is 5", True)

    def uses_the_tool(completions, episodes, **columns):
        assert completions == [episode.messages for episode in episodes]
        return [float(messages[1]["role"] == "tool") for messages in completions]

    records = [{"prompt": [turn("user", "2+3")], "label": "5"}]
    run = train(
        actor_ckpt_dir=taught,
        train_file=records,
        tools="tests.support.environments:add",
        reward_fn=uses_the_tool,
        task="gsm8k",
        grader_weight=1,
        max_new_tokens=99,
        top_k=1,
    )
    assert [run.metrics[0][key] for key in ("reward_mean", "turns", "tool_calls", "tool_errors")] == [2, 2, 1, 0]
    assert rollouts(run.log_dir)[0]["messages"][0]["tool_calls"][0]["function"] == json.loads(CALL)

    labels = write_lines(tmp_path / "labels.jsonl", records)
    for turns, accuracy in (2, 1.0), (1, 0.0):
        flags = [f"--label_file={labels}", f"--log_dir={tmp_path}/eval", "--task=gsm8k", f"--max_turns={turns}"]
        assert main(["evaluate", f"--ckpt_dir={taught}", "--tools=tests.support.environments:add", *flags]) == 0
        assert (tmp_path / f"eval/results-{accuracy}.json").exists()
