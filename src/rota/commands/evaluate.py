"""`rota evaluate`: grading any checkpoint's greedy answers, as a run does with its held-out records."""

import json
from dataclasses import replace
from itertools import count
from pathlib import Path

from rota.config.evaluate import EvaluateConfig
from rota.config.groups.hardware import session_config
from rota.data.prompts import choose_format, encode_prompts
from rota.data.unused_fields import report_unused_fields
from rota.engine.budgets import PlannedModel, Workload
from rota.engine.loading import Pins, find_tokenizer, open_policy, sampling_stop_ids
from rota.engine.session import Session
from rota.engine.size_checks import check_cache
from rota.environments.rules import load_episode_functions, longest_sequence, make_rules, with_held_out_seeds
from rota.environments.tools import tool_schemas
from rota.errors import explaining_paths
from rota.log import logger
from rota.monitoring import console
from rota.parallel.device import choose_device, choose_dtype
from rota.parallel.mesh import open_mesh, world_size
from rota.rollout.evaluation import Evaluation, answer_greedily, count_wins, grade_answers
from rota.run_dir import atomic
from rota.run_dir.paths import check_can_be_made
from rota.trainer import data_checks, label_checks
from rota.trainer.parallel_layout import choose_layout
from rota.trainer.summary import describe_model, describe_prompts
from rota.weights.checkpoint import Checkpoint


def evaluate(config: EvaluateConfig) -> None:
    """Answer every record of --label_file, log the accuracy, and write the answers into --log_dir."""
    log_dir = Path(config.log_dir)
    device = choose_device(config.device)
    pins = Pins(model_impl=config.model_impl)
    with explaining_paths():
        check_can_be_made("log_dir", log_dir)
        data_checks.warn_of_escapes(config.stop)
        checkpoint = open_policy("ckpt_dir", config.ckpt_dir, config.config_file, pins)
        spec = checkpoint.base.spec
        config, pins = _as_trained(config, pins, checkpoint)
        records = data_checks.read(config, "label_file", pins)
        bad_labels = label_checks.find_bad_labels(config, "label_file", records)
        report_unused_fields(records, "label_file", passes_all=bool(config.env))
        functions = load_episode_functions(config)
        tokenizer = find_tokenizer(config.tokenizer_path, checkpoint, config.ckpt_dir, pins)
        prompt_format = choose_format(config, tokenizer).with_tools(tool_schemas(functions["tools"]))
        stops = sampling_stop_ids(prompt_format, checkpoint)
        max_seq_len = config.settled_max_seq_len(spec.context, has_episodes=config.has_episodes)
        model_type = checkpoint.base.model_type
        rules = make_rules(config, functions, prompt_format, model_type, stops, config.max_new_tokens, max_seq_len)
        prompts = encode_prompts(records, prompt_format, max_seq_len, config.max_new_tokens, config.stop)
    prompts = with_held_out_seeds(label_checks.without_labels(prompts, bad_labels))
    data_checks.warn_of_misread_prompts(prompts, prompt_format)
    data_checks.check_prompts(prompts, spec.vocab_size, max_seq_len, data_checks.UNANSWERED)
    answerable = [prompt for prompt in prompts if prompt.max_new_tokens > 0]
    longest = longest_sequence(answerable, rules)
    data_checks.check_contexts(longest, {"model": spec})
    logger.info("\n".join([f"model   {describe_model(checkpoint)}", *describe_prompts(answerable, tokenizer, stops)]))

    workload = Workload(session_config(config), [PlannedModel(checkpoint)], choose_dtype(config.dtype, device), longest)
    layout = choose_layout(workload, device, world_size(), {"model": spec.splittable_heads})
    workload = replace(workload, config=workload.config.with_buffer_size(layout.max_buffer_size))
    check_cache(longest, spec, workload.dtype, device, layout.tensor_size)
    with open_mesh(device, layout.tensor_size) as mesh, Session.for_workload(workload, mesh) as session:
        policy = session.add_frozen("model", checkpoint.base, checkpoint.adapter.as_policy(), prompt_format, stops)
        responses = answer_greedily(policy, prompts, rules)
        if config.task:
            evaluation = grade_answers(config.task, prompts, responses, session.context)
        else:
            evaluation = count_wins(prompts, responses)
        console.log_evaluation("Evaluated", evaluation.summary)
        logger.info(f"The answers are in {mesh.on_lead(lambda: _write(evaluation, log_dir))}")


def _as_trained(config: EvaluateConfig, pins: Pins, checkpoint: Checkpoint) -> tuple[EvaluateConfig, Pins]:
    """Fill in the date and the settings that one of Rota's checkpoints was trained with, unless flags give them."""
    manifest = checkpoint.manifest
    if manifest is None:
        return config, pins
    given = set(config.model_fields_set)
    lengths = {"max_seq_len", "max_new_tokens"}
    if given & lengths:  # or the run's max_seq_len would cap a new max_new_tokens
        given |= lengths
    if config.chat_template.lower() == "none":
        given |= {"system_prompt", "chat_template_kwargs"}
    trained = {flag: value for flag, value in manifest.prompting.items() if flag not in given}
    return config.model_copy(update=trained), replace(pins, today=manifest.today or pins.today)


def _write(evaluation: Evaluation, log_dir: Path) -> Path:
    """Write the results under a name that another model with the same accuracy has not taken, and return it."""
    accuracy = round(evaluation.summary["accuracy"], 4)
    for number in count(1):
        name = f"{accuracy}.json" if number == 1 else f"{accuracy}-{number}.json"
        results = log_dir / f"results-{name}"
        if not results.exists() or _holds(results, evaluation):
            break
    atomic.write_json(results, evaluation.results)
    atomic.write_json(log_dir / f"summary-{name}", evaluation.summary)
    return results


def _holds(file: Path, evaluation: Evaluation) -> bool:
    try:
        return json.loads(file.read_bytes()) == evaluation.results
    except (OSError, ValueError):
        return False
