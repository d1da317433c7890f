"""The plan of `rota evaluate` for one model: all that can be checked before any weights load."""

from dataclasses import dataclass, replace

from rota.config.evaluate import EvaluateConfig
from rota.config.groups.episodes import EPISODE_FLAGS
from rota.data.prompts import Prompt, encode_prompts
from rota.environments.rules import EpisodeRules, longest_sequence, make_rules, with_environment, with_held_out_seeds
from rota.environments.tools import tool_schemas
from rota.model.spec import ModelSpec
from rota.rewards.loading import RewardModelSource, open_reward_model
from rota.trainer import data_checks, label_checks
from rota.trainer.policies import Policy
from rota.trainer.reward_checks import check_reward_inputs
from rota.trainer.reward_sources import RewardSources
from rota.user_code.loading import load_functions
from rota.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class EvaluationPlan:
    """A model, the prompts that it is to answer, and the rewards that score its answers."""

    policy: Policy[EvaluateConfig]
    prompts: list[Prompt]  # with those that are too long, since they count as wrong
    rules: EpisodeRules | None
    rewards: RewardSources

    @property
    def longest_sequence(self) -> int:
        return longest_sequence(self.prompts, self.rules)

    @property
    def reward_checkpoint(self) -> Checkpoint | None:
        """The reward model, if there is one that the session itself runs."""
        source = self.rewards.reward_model
        return source.checkpoint if isinstance(source, RewardModelSource) else None

    @property
    def specs(self) -> dict[str, ModelSpec]:
        """The models that the session will run, by the names that messages give them."""
        checkpoints = {f"model {self.policy.name}": self.policy.checkpoint, "reward model": self.reward_checkpoint}
        return {name: checkpoint.base.spec for name, checkpoint in checkpoints.items() if checkpoint}


def plan_evaluation(policy: Policy[EvaluateConfig]) -> EvaluationPlan:
    """Read and check the records and the rewards, and tokenise the prompts for one model."""
    config = policy.config
    base = policy.checkpoint.base
    records = data_checks.read(config, "label_file", policy.pins)
    bad_labels = label_checks.find_bad_labels(config, "label_file", records)
    sources = {flag: config.function_sources(flag) for flag in ("reward_fn", *EPISODE_FLAGS)}
    functions = with_environment(load_functions(sources), config)
    reward_functions = functions["reward_fn"]
    columns, judge_prompt = check_reward_inputs(config, reward_functions, {"label_file": records}, scores_held_out=True)
    form = policy.prompt_format.with_tools(tool_schemas(functions["tools"]))
    reward_model = open_reward_model(config, policy.checkpoint, form.tokenizer, policy.pins)
    max_seq_len = config.settled_max_seq_len(base.spec.context, has_episodes=config.has_episodes)
    prompts = encode_prompts(records, form, max_seq_len, config.max_new_tokens, config.stop)
    prompts = with_held_out_seeds(label_checks.without_labels(prompts, bad_labels))
    data_checks.warn_of_misread_prompts(prompts, form, reward_model.form if reward_model else None)
    data_checks.check_prompts(prompts, base.spec.vocab_size, max_seq_len, data_checks.UNANSWERED)
    plan = EvaluationPlan(
        replace(policy, prompt_format=form),
        prompts,
        make_rules(config, functions, form, base.model_type, policy.stop_ids, config.max_new_tokens, max_seq_len),
        RewardSources(config, form, reward_functions, columns, judge_prompt, reward_model),
    )
    data_checks.check_contexts(plan.longest_sequence, plan.specs)
    return plan
