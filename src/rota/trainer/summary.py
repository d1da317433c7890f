"""The summary that a run logs before it starts."""

from collections.abc import Collection, Sequence
from statistics import median_low

from rota.config.train import TrainConfig
from rota.data.prompts import Prompt
from rota.data.tokenizers import Tokenizer
from rota.functions import function_name, parameters_of
from rota.model.layout import body_size
from rota.trainer.algorithm import choose_advantage_fn
from rota.trainer.plan import Plan
from rota.trainer.supervised.plan import SupervisedPlan
from rota.trajectory import Trajectory
from rota.weights.checkpoint import Checkpoint

_SHOWN_CHARACTERS = 600
_OWN_FUNCTIONS = {"advantage_fn": "advantages", "loss_fn": "the loss"}
_FOR_A_CRITIC = ("critic_lr", "value_clip", "gamma", "gae_lambda", "critic_lambda", "discount_by", "whiten_advantages")


def describe_run(plan: Plan, ranks: int = 1) -> str:
    """Return the lines that name a run's models, rewards, size and first prompt."""
    config = plan.config
    sources = plan.sources
    weights = ", all weights" if config.lora_rank == 0 else ""
    if config.quant_bits:
        weights = f" with {config.quant_bits}-bit bases"
    layout = f", {plan.tensor_size} tensor x {ranks // plan.tensor_size} data parallel" if ranks > 1 else ""
    lines = [
        f"actor   {describe_model(sources.actor)}",
        f"critic  {_describe_critic(plan)}",
        f"reward  {_describe_reward(plan)}",
        *([f"KL to   {describe_model(sources.reference)}"] if sources.reference else []),
        *_describe_own_functions(config),
        *_describe_episodes(plan),
        f"run     {_describe_length(plan)}; "
        f"{plan.dtype}{weights} on {plan.device.type}{layout}; files in {plan.paths.log_dir}",
        f"round   {plan.samples_per_round} samples, {config.samples_per_prompt} of each prompt; "
        f"{plan.steps_per_round} step(s) per round, in {config.inner_epochs} inner epoch(s) with minibatches of "
        f"up to {config.max_batch_size}",
        *describe_prompts(plan.training_set, sources.tokenizer, plan.stop_ids),
    ]
    if any(checkpoint.base.is_meta for checkpoint in sources.checkpoints.values()):
        lines += _departures(plan)
    return "\n".join(lines)


def describe_supervised_run(plan: SupervisedPlan) -> str:
    """Return the lines that name a supervised run's model, its size, and what it makes of its first record."""
    first = plan.training_set[0][0][0]
    prompt = plan.prompt_format.tokenizer.spell(first.tokens[: -first.response_length])
    learned = first.actions if isinstance(first, Trajectory) else first.tokens[-first.response_length :]
    response = plan.prompt_format.tokenizer.spell(learned)
    half = _SHOWN_CHARACTERS // 2
    return (
        f"model   {describe_model(plan.checkpoint)}\n"
        f"run     {len(plan.training_set)} records, {_count_epochs(plan.total_steps / plan.steps_per_epoch)} of "
        f"{plan.steps_per_epoch} step(s); "
        f"{plan.dtype} on {plan.device.type}; files in {plan.paths.log_dir}\n"
        f"record  {prompt[-half:]!r} is read,\n"
        f"        and {response[-half:]!r} is {plan.task.use_of_response}"
    )


def describe_prompts(prompts: Sequence[Prompt], tokenizer: Tokenizer, stop_ids: Collection[int]) -> list[str]:
    """Return the lines that show the first prompt as the model sees it, and the lengths of all."""
    first = prompts[0]
    if not first.record.has_prompt:
        return ["prompt  comes from the environment's reset"]
    text = tokenizer.spell(first.ids)
    label = first.record.label
    half = _SHOWN_CHARACTERS // 2
    shown = repr(text) if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]!r} ... {text[-half:]!r}"
    lengths = [len(prompt.ids) for prompt in prompts]
    stop_tokens = [f"{tokenizer.spell([id_])!r} ({id_})" for id_ in sorted(stop_ids)]
    stops = ", ".join([*stop_tokens, *map(repr, first.stop)])
    return [
        f"prompt  {shown}",
        f"        comes from {first.record.where}{'' if label is None else f', with the label {label!r:.60}'}",
        f"tokens  prompts have {min(lengths)} to {max(lengths)} (median {median_low(lengths)}), and leave at least "
        f"{min(prompt.max_new_tokens for prompt in prompts)} for a response, which stops at {stops or 'nothing'}",
    ]


def describe_model(checkpoint: Checkpoint) -> str:
    """Return a model's name and size. An adapter is named together with its base."""
    size = body_size(checkpoint.base.spec)
    rounded = f"{size / 1e9:.1f}B" if size >= 1e9 else f"{size / 1e6:.3g}M"
    base = f"{checkpoint.base.location.name} ({rounded})"
    if not checkpoint.adapter.loras:
        return base
    if checkpoint.adapter_name:
        return f"{checkpoint.adapter_name}, an adapter on {base}"
    return f"{base}, with the adapter that its files hold"


def _describe_length(plan: Plan) -> str:
    if not plan.training_set[0].record.fields:  # With seeds:N, there is no file whose passes could be counted.
        return f"{plan.total_rounds} round(s)"
    epochs = _count_epochs(plan.total_rounds / plan.rounds_per_epoch)
    return f"{len(plan.training_set)} prompts, {epochs}, {plan.total_rounds} round(s)"


def _count_epochs(epochs: float) -> str:
    return f"{epochs:.3g} epoch(s)" if epochs < 1 else f"{round(epochs, 2):g} epoch(s)"


def _describe_own_functions(config: TrainConfig) -> list[str]:
    flags = config.recorded()
    parts = [f"{what} from {flags[flag]}" for flag, what in _OWN_FUNCTIONS.items() if flags[flag]]
    return [f"update  {config.algorithm}, with {' and '.join(parts)}"] if parts else []


def _describe_episodes(plan: Plan) -> list[str]:
    config = plan.config
    if not config.has_episodes:
        return []
    turns = f"{config.max_turns} turn(s) and " if config.max_turns else ""
    lines = [f"episode at most {turns}{plan.max_seq_len} tokens"]
    if config.env and plan.training_set[0].record.has_prompt:
        lines[0] += "; a prompt from the environment's reset replaces the record's, which is shown below"
    if config.tools:
        names = ", ".join(map(function_name, plan.functions["tools"]))
        lines.append(f"tools   {names}, which run with your rights on arguments that the model chooses")
    return lines


def _describe_critic(plan: Plan) -> str:
    config = plan.config
    if config.has_shared_critic:
        return f"a value head on the actor, which starts at zero; its loss has the weight {config.value_coef:g}"
    if critic := plan.sources.critic:
        return f"{describe_model(critic)}{'' if critic.adapter.head else ', with a zero head'}"
    if config.advantage_fn:
        return "none"
    # These flags are not refused, since one file of settings may serve every algorithm.
    used = parameters_of(choose_advantage_fn(config, {}))
    idle = [f"--{flag}" for flag in _FOR_A_CRITIC if config.differs_from_default(flag) and flag not in used]
    ignored = f", and ignores {', '.join(idle)}" if idle else ""
    if not config.algorithm_row.needs_groups:
        return f"none: {config.algorithm} needs none{ignored}"
    return f"none: {config.algorithm} compares {config.samples_per_prompt} samples of each prompt{ignored}"


def _describe_reward(plan: Plan) -> str:
    sources = plan.sources
    config = plan.config
    names = {"grader": f"the {config.task} grader", "judge": f"the judge {config.judge_model} at {config.judge_url}"}
    names["env"] = f"the environment {config.recorded()['env']}"
    if sources.teacher:
        names["teacher"] = f"the log-probabilities of the teacher {describe_model(sources.teacher)}"
    if sources.reward_model:
        pooling = sources.reward_model.reading.pooling
        names["model"] = f"{describe_model(sources.reward_model.checkpoint)}, with --reward_pooling {pooling}"
    elif sources.classifier:
        names["model"] = sources.classifier.classifier.describe()
    recorded = config.recorded()["reward_fn"]
    functions = iter(recorded if isinstance(recorded, list) else [recorded])
    terms = [(next(functions) if kind == "function" else names[kind], w) for kind, w in config.reward_weights]
    return " + ".join(name if weight == 1 else f"{weight:g} x {name}" for name, weight in terms)


def _departures(plan: Plan) -> list[str]:
    """Return the lines that list how this run differs from llama-rlhf, with the flags that undo each difference."""
    config = plan.config
    reward_model = plan.sources.reward_model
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
            plan.first_round_lr_scale != 1,
            "the actor's lr is lowered in the first round, not for good",
            f"--lr {config.lr / 10:g} --critic_lr {plan.peak_critic_lr:g} --first_round_lr_scale 1",
        ),
    ]
    lines = [f"  {what:<60} {undo}" for in_force, what, undo in departures if in_force]
    return ["Where Rota departs from llama-rlhf, and the flags that undo it:", *lines] if lines else []
