"""What a run says before it starts."""

from rota.drivers.plan import Plan
from rota.model.layout import body_size
from rota.parallel.mesh import Mesh
from rota.weights.checkpoint import Checkpoint


def describe_run(plan: Plan, mesh: Mesh) -> str:
    cast, config = plan.cast, plan.config
    if cast.reward_model:
        reward = f"{_describe(cast.reward_model.checkpoint)}, {cast.reward_model.reading.pooling} pooling"
    elif config.reward_fn:
        reward = plan.settings()["reward_fn"]
    else:
        reward = f"the {config.task} grader"
    ranks = f", {mesh.tensor.size} tensor x {mesh.data.size} data parallel" if mesh.hosts.size > 1 else ""
    lines = [
        f"actor   {_describe(cast.actor)}",
        f"critic  {_describe(cast.critic)}{'' if cast.critic.adapter.head else ', with a zero head'}",
        f"reward  {reward}",
        f"run     {len(plan.training_set)} prompts, {config.epochs} epoch(s), {plan.total_rounds} round(s); "
        f"{plan.dtype} on {mesh.device.type}{ranks}; files in {plan.paths.log_dir}",
    ]
    if any(checkpoint.base.is_meta for checkpoint in cast.checkpoints.values()):
        lines += _departures(plan)
    return "\n".join(lines)


def _describe(checkpoint: Checkpoint) -> str:
    size = body_size(checkpoint.base.spec)
    rounded = f"{size / 1e9:.1f}B" if size >= 1e9 else f"{size / 1e6:.3g}M"
    return f"{checkpoint.base.location.name} ({rounded}{' + its adapter' if checkpoint.adapter.loras else ''})"


def _departures(plan: Plan) -> list[str]:
    """Those of Rota's differences from llama-rlhf that this run's flags leave in force."""
    config, reward_model = plan.config, plan.cast.reward_model
    pooling = reward_model.reading.pooling if reward_model else "dense"
    departures = [
        (config.top_k != 1, "rollouts are sampled, not greedy", "--top_k 1"),
        (config.kl_coef > 0, "a KL penalty holds the actor near its start", "--kl_coef 0"),
        (
            config.rollout_size != "all",
            f"it trains after every {plan.rollout_size} prompts, not once an epoch",
            "--rollout_size all",
        ),
        (pooling != "dense", f"a response gets its {pooling} score, not one for each token", "--reward_pooling dense"),
        (
            bool(reward_model) and config.reward_scaling != "none",
            "the reward model's scores are standardised",
            "--reward_scaling none",
        ),
        (plan.prompt_format.chat_template is not None, "prompts go into a chat template", "--chat_template none"),
        (
            config.first_round_lr_scale != 1,
            "the actor's lr is lowered in the first round, not for good",
            f"--lr {config.lr / 10:g} --critic_lr {plan.critic_lr:g} --first_round_lr_scale 1",
        ),
    ]
    lines = [f"  {what:<60} {undo}" for in_force, what, undo in departures if in_force]
    return ["Where Rota departs from llama-rlhf, and the flags that undo it:", *lines] if lines else []
