"""Run folders that are written as JSON, and the text of their pages."""

import json
from html.parser import HTMLParser

import tokenizers
import transformers

from rota.data.tokenizers import HuggingFaceTokenizer
from tests.support.checkpoints import write_lines

SETTINGS = {
    "actor_ckpt_dir": "some/model",
    "task": "gsm8k",
    "epochs": 2,
    "dtype": "fp32",
    "clip_range": 0.2,
    "max_batch_size": 16,
    "inner_epochs": 1,
}
HOSTILE = (
    '</p></title></style><script>document.title = "ran"</script><img src=x onerror="document.title = 1">'
    "<b id=injected>{{ 7 * 7 }} &amp; <!--"
)


def line(number, **changes):
    """Return the line of metrics.jsonl of a healthy round."""
    return {
        "epoch": 1,
        "round": number,
        "reward_mean": 0.5,
        "reward_std": 0.5,
        "kl": 0.01,
        "entropy": 1.0,
        "explained_variance": 0.3,
        "truncated_fraction": 0.1,
        "samples": 64,
        "response_tokens": 6400,
        "clip_fraction": 0.02,
        "first_ratio_gap": 3e-5,
        "peak_memory_mb": 900.0,
        "seconds": {"sample": 3.0, "update_actor": 5.0, "total": 8.5},
    } | changes


def lines(**columns):
    """Return a line of metrics for each row of the columns."""
    rows = zip(*columns.values(), strict=True)
    return [line(number, **dict(zip(columns, row, strict=True))) for number, row in enumerate(rows, 1)]


def result(question, predict="7", finished=True, **changes):
    """Return one record of a results file, for a question whose right answer is 7."""
    correct = finished and predict == "7"
    answer = {"output": f"It is {predict}", "label": "7", "predict": predict, "correct": correct, "finished": finished}
    return {"instruction": question, **answer, **changes}


def scored(rewards):
    """Return the results of an evaluation that has rewards and no grader."""
    ungraded = {"label": None, "predict": None, "correct": None, "finished": True}
    return [
        {"instruction": f"Question {number}?", "output": f"Worth {reward}", "reward": reward, **ungraded}
        for number, reward in enumerate(rewards)
    ]


def rollout(ids, **changes):
    per_token = {"advantages": [0.5] * len(ids), "values": [0.25] * len(ids), "kl": [0.125] * len(ids)}
    record = {"instruction": "Why?", "output": "So.", "label": "7", "reward": 1.0, "finished": True}
    return record | {"response_ids": ids} | per_token | changes


def episode(turns, observations, group=0, **changes):
    """Return the rollout of an episode in which each byte is a token, and each turn has its number as its advantage."""
    encode = byte_tokenizer().encode_bare
    record = {"response_ids": [], "action_mask": [], "advantages": [], "messages": []}
    for number, (said, heard) in enumerate(zip(turns, observations, strict=True), 1):
        record["response_ids"] += encode(said + heard)
        record["action_mask"] += [True] * len(said) + [False] * len(heard)
        record["advantages"] += [number] * len(said)
        record["messages"] += [{"role": "assistant", "content": said}, {"role": "user", "content": heard}]
    per_turn = {"turn_lengths": list(map(len, turns)), "turn_rewards": [0.5] * len(turns)}
    return {"instruction": "Play", "reward": 1.0, "finished": True, "group": group, **record, **per_turn, **changes}


def write_run(folder, metrics=(), evaluations=None, rollouts=None, **settings):
    """Write a run's folder. `evaluations` and `rollouts` map the numbers of some rounds to their records."""
    (folder / "rollouts").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(SETTINGS | {"log_dir": str(folder)} | settings))
    write_lines(folder / "metrics.jsonl", metrics)
    summaries = []
    for number, results in (evaluations or {}).items():
        key, field = ("reward_mean", "reward") if "reward" in results[0] else ("accuracy", "correct")
        mean = sum(record[field] or 0 for record in results) / len(results)
        (folder / (name := f"results-round-{number}-{mean}.json")).write_text(json.dumps(results))
        interval = {f"{key}_low": mean / 2, f"{key}_high": (1 + mean) / 2}
        summaries.append({"epoch": 1, "round": number, key: mean, **interval, "results_file": name})
    write_lines(folder / "evaluations.jsonl", summaries)
    for number, records in (rollouts or {}).items():
        write_lines(folder / "rollouts" / f"round-{number:05}.jsonl", records)
    return folder


def byte_tokenizer():
    """Return a tokenizer in which each byte is a token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return HuggingFaceTokenizer(None, transformers.PreTrainedTokenizerFast(tokenizer_object=core))


def text_of(page):
    """Return the words of a page's body, with a space wherever there was a tag."""
    parts = []
    parser = HTMLParser()
    parser.handle_data = parts.append
    parser.feed(page.partition("<body>")[2])
    return " ".join(" ".join(parts).split())
