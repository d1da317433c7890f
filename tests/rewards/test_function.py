"""Reward functions: where they come from, how they are called, and what is logged of them."""

import asyncio
import functools
from statistics import fmean

import pytest

from rota import RotaError
from tests.support.checkpoints import CHAT_TEMPLATE, hf_tokenizer, llama, questions, save
from tests.support.hooks import count_digits
from tests.support.runs import flat_adapter, rollouts

TWO_FUNCTIONS = """
def length(completions, **kwargs): return [len(text) for text in completions]
def one(prompts, responses, records): return [1] * len(prompts)
"""


def length(completions, **kwargs):
    return [len(text) / 10 for text in completions]


def test_a_function_can_import_its_neighbours(train, tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("BONUS = 3")
    (tmp_path / "r.py").write_text("from reward_neighbour import BONUS\ndef f(p, r, x): return [BONUS, True]")
    result = train(reward_fn=f"{tmp_path}/r.py:f", train_file=questions(2))
    assert [row["reward"] for row in rollouts(result.log_dir)] == [3.0, 1.0]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "no Python file"),
        ("import no_such_module", r"importing .* raised ModuleNotFoundError.*r\.py, line 1"),
        ("import sys; sys.exit(0)", r"importing .* raised SystemExit"),
        ("def rewards(p, r, x): pass", "has no function reward. Did you mean rewards"),
        ("def reward(responses): pass", r"should be NAME\(prompts, responses, records\)"),
        ("def reward(completions, lable): pass", "has the parameter 'lable'.*Did you mean label"),
        ("def reward(p, r, x):\n    return x[0]['gold']", r"raised KeyError: 'gold' \(.*r\.py, line 2\)"),
        ("def reward(p, r, x): return 1.0", "returned 1.0"),
        ("def reward(p, r, x): return {0: 0.5, 1: 0.5}", "returned {0: 0.5"),
        ("def reward(p, r, x): return [1.0]", "returned 1 rewards for 2 responses"),
        ("def reward(p, r, x): return [1.0, None]", r"gave None for train_file, record \d"),
        ("def reward(completions): return [1.0, 'good']", "gave 'good' for train_file"),
        ("def reward(completions): return [1.0, float('nan')]", "gave nan for the response"),
        ("def reward(completions, log_metric): return log_metric('kl', 1) or [1, 2]", "logs 'kl', which is Rota's"),
        ("def reward(completions, log_extra): log_extra('a', [])", "log_extra got 0 values of 'a'"),
    ],
)
def test_a_function_that_breaks_the_contract_is_explained(train, tmp_path, code, message):
    if code:
        (tmp_path / "r.py").write_text(code)
    with pytest.raises(RotaError, match=message):
        train(reward_fn=f"{tmp_path}/r.py:reward", train_file=questions(2))


@pytest.mark.parametrize(
    "source", ["two_rewards.py:length,two_rewards.py:one", "two_rewards.py:length,one", "two_rewards:length, one"]
)
def test_each_function_has_its_weight_and_its_curve(train, tmp_path, monkeypatch, source):
    (tmp_path / "two_rewards.py").write_text(TWO_FUNCTIONS)
    monkeypatch.chdir(tmp_path)
    result = train(reward_fn=source, reward_fn_weight="0.5,-2", epochs=2, label_file=questions(2, 20))
    rows = rollouts(result.log_dir)
    lengths = [len(row["output"]) for row in rows]
    assert [row["reward"] for row in rows] == [0.5 * n - 2 for n in lengths]
    assert [row["reward_parts"] for row in rows] == [{"function": n + 1, "length": n, "one": 1} for n in lengths]
    line = result.metrics[0]
    assert (line["reward_length"], line["reward_one"]) == (fmean(lengths), 1)
    assert line["reward_function"] == fmean(lengths) + 1
    assert result.evaluations[-1]["reward_one"] == 1
    page = (result.log_dir / "report.html").read_text()
    assert all(f'aria-label="{name} by round' in page for name in ("length", "one"))


def test_functions_of_one_name_are_told_apart(train):
    def constant(completions, value, **kwargs):
        return [value] * len(completions)

    def mean(completions):
        return [7] * len(completions)

    line = train(reward_fn=[functools.partial(constant, value=2), functools.partial(constant, value=3), mean]).metrics[
        0
    ]
    assert (line["reward_constant"], line["reward_constant_2"], line["reward_mean_2"]) == (2, 3, 7)
    assert line["reward_mean"] == 12


def test_the_weights_must_match_the_functions(train):
    with pytest.raises(RotaError, match=r"has 1 weight\(s\) for 2 reward function"):
        train(reward_fn=[length, count_digits], reward_fn_weight=0.5)


def test_trls_convention_gets_a_list_for_each_column(train):
    calls = []

    def reward(prompts, completions, answer, **kwargs):
        calls.append({"prompts": prompts, "completions": completions, "answer": answer, **kwargs})
        return [0.0] * len(prompts)

    records = [{"prompt": f"What is {n}?", "answer": str(n), "level": n} for n in range(3)]
    rows = rollouts(train(reward_fn=reward, train_file=records, samples_per_prompt=2).log_dir)
    (call,) = calls
    assert call["prompts"] == [f"What is {row['index']}?" for row in rows]
    assert call["completions"] == [row["output"] for row in rows]
    assert call["completion_ids"] == [row["response_ids"] for row in rows]
    assert call["answer"] == [str(row["index"]) for row in rows]
    assert call["level"] == [row["index"] for row in rows]
    assert call["truncated"] == [not row["finished"] for row in rows]
    assert "prompt" not in call


def test_a_conversation_and_its_completion_are_lists_of_messages(train, tmp_path):
    calls = []

    def reward(prompts, completions, **kwargs):
        calls.append((prompts, completions))
        return [0.0] * len(prompts)

    prompt = [{"role": "system", "content": "The answer"}, {"role": "user", "content": "What is 1 + 1?"}]
    actor = save(tmp_path / "chat", llama(), hf_tokenizer(CHAT_TEMPLATE))
    (row,) = rollouts(train(actor_ckpt_dir=actor, reward_fn=reward, train_file=[{"prompt": prompt}]).log_dir)
    assert calls == [([prompt], [[{"role": "assistant", "content": row["output"]}]])]


@pytest.mark.parametrize(("third", "warns"), [("records", False), ("rows", True)])
def test_a_third_parameter_that_is_no_column_gets_the_records_as_it_always_has(train, messages, third, warns):
    reward = eval(f"lambda prompts, completions, {third}: [float(record['label']) for record in {third}]")
    rows = rollouts(train(reward_fn=reward).log_dir)
    assert [row["reward"] for row in rows] == [float(row["label"]) for row in rows]
    assert any("gets whole records" in message for message in messages) == warns


def test_an_async_function_trains_as_a_plain_one_even_inside_a_running_loop(train):
    loops = set()

    async def waiting(completions, **kwargs):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0.01)
        return length(completions)

    async def as_in_a_notebook():
        return train(reward_fn=waiting, epochs=2)

    ours = asyncio.run(as_in_a_notebook())
    assert flat_adapter(ours.actor_dir).equal(flat_adapter(train(reward_fn=length, epochs=2).actor_dir))
    assert len(loops) == 1


def test_none_means_that_a_function_does_not_apply(train):
    def for_small(completions, label):
        return [10.0 if int(number) < 2 else None for number in label]

    def for_even(completions, label):
        return [None if int(number) % 2 else 1.0 for number in label]

    result = train(reward_fn=[for_small, for_even], train_file=questions(4))
    rows = {row["label"]: row for row in rollouts(result.log_dir)}
    assert {label: row["reward"] for label, row in rows.items()} == {"0": 11, "1": 10, "2": 1, "3": None}
    assert rows["3"]["left_out"] == "no_reward"
    assert not any(rows["3"]["advantages"])
    line = result.metrics[0]
    assert (line["reward_for_small"], line["reward_for_even"], line["reward_mean"]) == (10, 1, pytest.approx(22 / 3))
    assert (line["samples_without_reward"], line["trained_samples"]) == (1, 3)


def test_a_round_without_any_reward_trains_nothing_and_says_so(train, messages):
    result = train(reward_fn=lambda completions: [None] * len(completions))
    assert (result.metrics[0]["updates"], result.metrics[0]["reward_mean"]) == (0, None)
    assert any("Round 1 trains nothing, because the reward functions returned None" in text for text in messages)


def test_a_function_learns_the_round_and_whether_it_is_an_evaluation(train):
    seen = []

    def in_trls_way(completions, round_number, is_evaluation, trainer_state):
        seen.append((round_number, is_evaluation, trainer_state.global_step, trainer_state.max_steps))
        return length(completions)

    def in_rotas_way(prompts, responses, records, round_number):
        return [round_number] * len(prompts)

    result = train(reward_fn=[in_trls_way, in_rotas_way], rollout_size=4, label_file=questions(2, 20))
    assert seen == [(0, True, 0, 2), (1, False, 0, 2), (2, False, 1, 2), (2, True, 2, 2)]
    assert [line["reward_in_rotas_way"] for line in result.metrics] == [1, 2]


def test_a_function_logs_metrics_and_columns_of_its_own(train):
    def reward(completions, log_metric, log_extra):
        log_metric("longest", max(map(len, completions)))
        log_metric("reward_env", 1)  # which must not make the evaluation look like that of an environment
        log_extra("upper", [text.upper() for text in completions])
        return length(completions)

    result = train(reward_fn=reward, label_file=questions(2, 20))
    rows = rollouts(result.log_dir)
    assert result.metrics[0]["longest"] == max(len(row["output"]) for row in rows)
    assert [row["extra"] for row in rows] == [{"upper": row["output"].upper()} for row in rows]
    assert "longest" in result.evaluations[0]


def test_a_response_near_the_length_limit_gets_dapos_penalty(train):
    flags = {"reward_fn": lambda completions: [0] * len(completions), "samples_per_prompt": 8, "max_new_tokens": 20}
    rows = rollouts(train(**flags, overlong_buffer=10).log_dir)
    lengths = [len(row["response_ids"]) for row in rows]
    assert min(lengths) < 10
    assert any(10 < n < 20 for n in lengths)
    assert [row["reward"] for row in rows] == pytest.approx([min(0, (20 - 10 - n) / 10) for n in lengths])


def passing_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def for_each_completion(function):
    @functools.wraps(function)
    def wrapper(completions, label, **kwargs):
        return list(map(function, completions, label))

    return wrapper


@pytest.mark.parametrize(
    "reward",
    [
        passing_on(lambda prompts, completions, label, **kwargs: list(map(float, label))),
        for_each_completion(lambda text, right: float(right)),
    ],
)
def test_a_decorated_function_is_called_as_its_decorator_needs(train, reward):
    records = [{"instruction": "Add.", "label": label} for label in ("3", "5")]
    assert [row["reward"] for row in rollouts(train(reward_fn=reward, train_file=records).log_dir)] == [3, 5]


def test_a_decorator_that_hides_the_parameters_is_warned_of(train, messages):
    train(reward_fn=lambda *args, **kwargs: [0] * len(args[0]))
    assert any("add @functools.wraps" in message for message in messages)


def test_a_function_that_starts_with_completions_is_never_given_prompts_there(train):
    with pytest.raises(RotaError, match="has the parameter 'solution'"):
        train(reward_fn=lambda completions, solution, level: [0] * len(completions))


def test_an_optional_parameter_for_the_records_keeps_the_three_lists(train):
    seen = []

    def reward(prompts, completions, records=None):
        seen.append((prompts, type(completions[0]), records))
        return [0]

    record = {"messages": [{"role": "user", "content": "Add."}]}
    train(reward_fn=reward, train_file=[record])
    assert seen == [(["Add."], str, [record])]


def test_columns_arrive_with_their_empty_values(train):
    seen = []

    def reward(completions, wanted, hint, **kwargs):
        seen.extend([wanted, hint])
        return [0]

    train(reward_fn=reward, train_file=[{"instruction": "Add.", "wanted": {"a": 1, "b": None}, "hint": None}])
    assert seen == [[{"a": 1, "b": None}], [None]]
