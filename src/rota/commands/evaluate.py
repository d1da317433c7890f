"""`rota evaluate`: grading or scoring a model's answers, and comparing two models on the same prompts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch

from rota.checkpointing.evaluation_files import EvaluationFiles
from rota.config.evaluate import EvaluateConfig
from rota.config.groups.hardware import session_config
from rota.engine.budgets import PlannedModel, Workload, largest_first
from rota.engine.session import Session
from rota.engine.size_checks import check_cache, check_round
from rota.errors import RotaError, explaining_paths
from rota.log import is_first_rank, logger
from rota.monitoring import console
from rota.monitoring.differences import describe_differences, paired_differences
from rota.parallel.device import choose_device, choose_dtype
from rota.parallel.mesh import open_mesh, world_size
from rota.rewards.reward import ScoringStep
from rota.rollout.evaluation import Evaluation, answer, count_wins, grade_answers, score_answers, ungraded
from rota.rollout.pass_rates import DIFFICULTIES, reported_ks, with_pass_rates
from rota.rollout.scoring import Scorer
from rota.run_dir.paths import check_can_be_made
from rota.trainer import data_checks
from rota.trainer.evaluation_plan import EvaluationPlan, plan_evaluation
from rota.trainer.parallel_layout import choose_layout
from rota.trainer.policies import open_policies, sampling_of
from rota.trainer.reward_sources import build_rewards
from rota.trainer.summary import describe_model, describe_prompts

_MEANINGS = {
    "too_easy": "are too easy, since every response passed",
    "too_hard": "are too hard, since no response passed",
    "mixed": "had responses that passed and responses that failed",
}


def evaluate(config: EvaluateConfig) -> Evaluation:
    """Let each model answer every record, log the scores and write the files. Return the evaluation of --ckpt_dir."""
    device = choose_device(config.device)
    with explaining_paths():
        check_can_be_made("log_dir", Path(config.log_dir))
        data_checks.warn_of_escapes(config.stop)
        plans = [plan_evaluation(policy) for policy in open_policies(config)]
    workload, tensor_size = _workload(plans, device)
    with open_mesh(device, tensor_size) as mesh, Session.for_workload(workload, mesh) as session:
        outcomes = []
        for plan in plans:
            evaluation = _evaluate(plan, session)
            outcomes.append((evaluation, mesh.on_lead(partial(_report, plan, evaluation))))
        if config.compare:
            mesh.on_lead(lambda: _report_comparison(plans, outcomes))
    return outcomes[0][0]


def _workload(plans: Sequence[EvaluationPlan], device: torch.device) -> tuple[Workload, int]:
    """Return the workload of all the models, and the tensor-parallel size."""
    config = plans[0].policy.config
    check_round(len(plans[0].prompts) * config.samples_per_prompt, 1, "Lower --samples_per_prompt.")
    models = largest_first(plan.policy.checkpoint for plan in plans)
    models += [PlannedModel(plan.reward_checkpoint) for plan in plans if plan.reward_checkpoint]
    longest = max(plan.longest_sequence for plan in plans)
    workload = Workload(session_config(config), models, choose_dtype(config.dtype, device), longest)
    kv_heads = {name: spec.splittable_heads for plan in plans for name, spec in plan.specs.items()}
    layout = choose_layout(workload, device, world_size(), kv_heads)
    check_cache(longest, models[0].checkpoint.base.spec, workload.dtype, device, layout.tensor_size)
    return replace(workload, config=workload.config.with_buffer_size(layout.max_buffer_size)), layout.tensor_size


def _evaluate(plan: EvaluationPlan, session: Session) -> Evaluation:
    policy = plan.policy
    config = policy.config
    prompts = plan.prompts
    answerable = [prompt for prompt in prompts if prompt.max_new_tokens > 0]
    shown_prompts = describe_prompts(answerable, policy.prompt_format.tokenizer, policy.stop_ids)
    logger.info("\n".join([f"model   {describe_model(policy.checkpoint)}", *shown_prompts]))
    rewards = build_rewards(plan.rewards, session)
    responses = answer(policy.add_to(session), prompts, plan.rules, config.samples_per_prompt, sampling_of(config))
    parts = []
    if any(reward.kind != "grader" for reward in rewards):
        try:
            parts.append(score_answers(Scorer(config, rewards), prompts, responses, ScoringStep(0, is_evaluation=True)))
        except RotaError:
            if is_first_rank():
                logger.warning(f"The answers are kept in {_write(plan, ungraded(prompts, responses)).results}")
            raise
    if config.task:
        parts.append(grade_answers(config.task, prompts, responses, session.context))
    if config.env:
        parts.append(count_wins(prompts, responses))
    return with_pass_rates(reduce(Evaluation.joined_with, parts), config.pass_reward)


def _write(plan: EvaluationPlan, evaluation: Evaluation) -> EvaluationFiles:
    config = plan.policy.config
    settings = config.recorded() | {"ckpt_dir": plan.policy.name, "temperature": config.settled_temperature}
    del settings["compare"]
    return EvaluationFiles.write(Path(config.log_dir), plan.policy.name, evaluation, settings)


def _report(plan: EvaluationPlan, evaluation: Evaluation) -> EvaluationFiles:
    """Write one model's files, and log its scores."""
    config = plan.policy.config
    summary = evaluation.summary
    files = _write(plan, evaluation)
    decoding = "sampled" if config.settled_temperature else "greedy"
    console.log_evaluation(f"Evaluated {plan.policy.name}, with {decoding} answers", summary)
    if config.samples_per_prompt > 1 or "accuracy" not in summary:
        _log_pass_rates(summary)
    records = [prompt.record for prompt in plan.prompts]
    if config.samples_per_prompt > 1 and any(record.fields for record in records):  # which seeds:N does not have
        files.write_prompts(records, evaluation)
        for kind in DIFFICULTIES:
            logger.info(f"{summary[kind]} prompt(s) {_MEANINGS[kind]}: {files.prompts(kind)}")
    logger.info(f"The answers are in {files.results}")
    return files


def _log_pass_rates(summary: dict[str, Any]) -> None:
    if "pass_reward" in summary:
        logger.info(f"A response passes if its reward is at least {summary['pass_reward']:g}. --pass_reward sets that.")
    if count := summary.get("without_reward"):
        logger.warning(
            f"{count} response(s) have no reward, because it failed, it was None, or the prompt was too long. "
            "pass@k counts them as failed."
        )
    for k in reported_ks(summary["samples_per_prompt"]):
        logger.info(f"  pass@{k}: {console.describe_rate(summary, f'pass_at_{k}')}")


def _report_comparison(plans: Sequence[EvaluationPlan], outcomes: Sequence[tuple[Evaluation, EvaluationFiles]]) -> None:
    name, baseline_name = (plan.policy.name for plan in plans)
    (evaluation, files), (baseline, baseline_files) = outcomes
    differences = paired_differences(evaluation, baseline)
    path = files.write_comparison(baseline_files, {"model": name, "baseline": baseline_name, **differences})
    heading = f"\n{name} against {baseline_name}, on the same prompts:"
    logger.info("\n".join([heading, *describe_differences(differences), f"The comparison is in {path}"]))
