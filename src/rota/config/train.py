"""Every flag of `rota train`, with its type, default and help text."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rota.config.values import (
    CHANGEABLE,
    Algorithm,
    ChangeableFlags,
    Count,
    Dtype,
    GroupSize,
    Integer,
    KlEstimator,
    LoraRank,
    LoraTargets,
    Lowercase,
    Natural,
    NonNegative,
    Number,
    PathText,
    Pooling,
    Positive,
    PromptTemplate,
    QuantBits,
    RecordSource,
    RewardSource,
    RolloutSize,
    Schedule,
    Seconds,
    Share,
    Sinks,
    Task,
    Temperature,
)

# llama-rlhf's flags come first, in its order, and may be given by position.
POSITIONAL_FLAGS = 20


def flag(default: Any, description: str) -> Any:
    return Field(default, description=description)


def borrowed(kind: type[BaseModel], names: Iterable[str]) -> dict[str, Any]:
    """Flags that mean the same in another command, as `create_model` takes them."""
    return {name: (kind.model_fields[name].annotation, kind.model_fields[name]) for name in names}


class TrainConfig(BaseModel):
    """None stands for a default that depends on the models; `drivers.plan` settles those."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    changeable: ClassVar[tuple[str, ...]] = CHANGEABLE

    actor_ckpt_dir: PathText = flag(
        ...,
        "The model to train: a hub id, a Hugging Face folder, a folder of Meta shards, a PEFT adapter, "
        "or an epoch-<k> of Rota's.",
    )
    actor_config_file: PathText | None = flag(
        None, "The actor's params.json or config.json. Default: the one beside the weights."
    )
    actor_save_dir: PathText | None = flag(None, "Where the actor is saved. Default: <log_dir>/actor.")
    critic_ckpt_dir: PathText | None = flag(
        None,
        "The model that the critic starts from. Default: the reward model if it shares the actor's "
        "tokenizer and is no larger, else the actor's base with a zero head.",
    )
    critic_config_file: PathText | None = flag(
        None, "The critic's params.json or config.json. Default: the one beside the weights."
    )
    critic_save_dir: PathText | None = flag(None, "Where the critic is saved. Default: <log_dir>/critic.")
    reward_model_ckpt_dir: PathText | None = flag(
        None,
        "A reward model: one from `rota reward`, Meta shards with a v_head, or any Hugging Face sequence classifier. "
        "Default: the reward is --reward_fn, else the grader of --task.",
    )
    reward_model_config_file: PathText | None = flag(
        None, "The reward model's params.json or config.json. Default: the one beside the weights."
    )
    task: Task | None = flag(
        None,
        "The grader that compares answers with labels: gsm8k, svamp or asdiv (the final number), math (the last box), "
        "mmlu, arc, csqa or agieval (a choice letter), bbh (by the label's kind), or exact (the text).",
    )
    train_file: RecordSource = flag(
        ..., "The prompts to train on: JSON, JSON Lines, CSV, TSV, Parquet or text, or a folder or glob of those."
    )
    label_file: RecordSource | None = flag(
        None, "Held-out prompts, evaluated before training and after each epoch. Default: no evaluation."
    )
    log_dir: PathText = flag(
        ..., "The folder for metrics, rollouts, results and saved state. A run that is there resumes."
    )
    lora_rank: LoraRank = flag(16, "The rank of fresh adapters; 0 trains all weights. A loaded adapter keeps its own.")
    max_batch_size: Count = flag(4, "Sequences per optimizer step, over all ranks.")
    max_buffer_size: Count = flag(96, "Sequences sampled or scored at once, over all ranks.")
    max_seq_len: Annotated[Integer, Field(ge=2)] = flag(512, "The most tokens in a prompt and its response.")
    epochs: Count = flag(1, "Passes over the training file.")
    inner_epochs: Count = flag(2, "Passes over each round's rollouts.")
    lr: NonNegative = flag(1e-5, "The actor's learning rate.")
    tokenizer_path: PathText | None = flag(
        None,
        "A SentencePiece or tiktoken file, or a folder or hub id with a tokenizer. "
        "Default: the one beside the weights, else config/tokenizer.model.",
    )

    rollout_size: RolloutSize = flag(256, "Prompts per round; 'all' makes a round an epoch.")
    prompts_per_epoch: Count | None = flag(
        None, "Makes an epoch this many prompts, taken from one shuffled pass after another. Default: one pass."
    )
    samples_per_prompt: Count = flag(1, "Responses sampled for each prompt.")
    max_new_tokens: Count | None = flag(
        None,
        "The most tokens in a response. Given without --max_seq_len, it lifts that to the model's context. "
        "Default: what --max_seq_len leaves.",
    )
    temperature: Temperature = flag(1.0, "The temperature of rollouts. Evaluation is greedy.")
    top_k: Annotated[Integer, Field(ge=0)] = flag(0, "Sample from the k likeliest tokens; 0 is off.")
    top_p: Annotated[Number, Field(gt=0, le=1)] = flag(
        1.0, "Sample from the likeliest tokens that make up this probability; 1 is off."
    )

    prompt_key: str | None = flag(
        None,
        "The field that holds the prompt; dots reach into objects. "
        "Default: instruction, prompt, question, problem or messages.",
    )
    label_key: str | None = flag(
        None,
        "The field that holds the label. Default: label, answer, answerKey, reward_model.ground_truth or solution.",
    )
    chat_template: PathText = flag("auto", "auto (the tokenizer's template, if it has one), none, or a Jinja file.")
    system_prompt: str | None = flag(None, "A system turn before each prompt. It needs a chat template.")
    prompt_template: PromptTemplate | None = flag(
        None, "Text around each instruction, as in '{instruction} Put the answer in \\boxed{}.'"
    )

    reward_fn: RewardSource | None = flag(
        None, "FILE.py:NAME, where NAME(prompts, responses, records) returns one number per response."
    )
    reward_pooling: Annotated[Pooling, Lowercase] | None = flag(
        None,
        "How a reward model's token scores become a reward: last, mean, or dense (each token gets its own). "
        "Default: as it was trained, which is mean for Meta shards and last for Hugging Face models.",
    )
    reward_label: Annotated[str, BeforeValidator(str)] | None = flag(
        None, "For a classifier with several classes: the name or number of the one whose probability is the reward."
    )
    reward_model_weight: Number = flag(1.0, "The reward model's weight in the sum of rewards.")
    reward_fn_weight: Number = flag(1.0, "The reward function's weight in the sum of rewards.")
    grader_weight: Number | None = flag(
        None, "The grader's weight in the sum of rewards. Default: 1 if it is the only source, else 0."
    )
    reward_scaling: Annotated[Literal["standard", "none"], Lowercase] = flag(
        "standard",
        "standard shifts and scales a reward model's scores to mean 0 and deviation 1, as measured in the "
        "first round, and the critic's head with them; none leaves both alone.",
    )
    truncation_penalty: NonNegative = flag(0.0, "Taken off the score of a response that was cut off.")

    algorithm: Annotated[Algorithm, Lowercase] = flag(
        "ppo", "ppo, or grpo or rloo, which need no critic: they compare the --samples_per_prompt of each prompt."
    )
    kl_coef: NonNegative = flag(0.05, "The weight of the KL penalty against the starting policy.")
    kl_placement: Annotated[Literal["reward", "loss"], Lowercase] | None = flag(
        None, "Whether the KL penalty goes into each token's reward or the loss. Default: loss for grpo, else reward."
    )
    kl_estimator: Annotated[KlEstimator, Lowercase] | None = flag(
        None, "With d the log-ratio: k1 is d, k2 d*d/2, k3 exp(-d)-1+d. Default: k1 in the reward, k3 in the loss."
    )
    kl_target: Positive | None = flag(
        None, "Adapt --kl_coef from round to round, toward this KL per token. Default: the weight is fixed."
    )
    entropy_coef: NonNegative = flag(0.0, "The weight of a bonus for each token's entropy, in the loss.")
    clip_range: Positive = flag(0.2, "How far the probability ratio may leave 1 before it is clipped.")
    value_clip: Positive = flag(0.2, "How far a value may move in one round before it is clipped.")
    gamma: Share = flag(1.0, "The discount per token.")
    gae_lambda: Share = flag(1.0, "The lambda of generalised advantage estimation.")
    critic_lr: NonNegative | None = flag(None, "The critic's learning rate. Default: --lr.")
    first_round_lr_scale: NonNegative = flag(
        0.1, "The share of --lr that the actor uses in the first round, while the critic settles; 1 without a critic."
    )
    critic_warmup_rounds: Natural = flag(0, "Rounds at the start in which only the critic trains.")
    lr_schedule: Annotated[Schedule, Lowercase] = flag(
        "constant", "constant, or linear or cosine, which lower both learning rates toward 0 over the run's rounds."
    )
    lr_warmup_rounds: Natural = flag(0, "Rounds over which each learning rate first rises.")
    lora_alpha: Positive | None = flag(None, "Fresh adapters are scaled by alpha / rank. Default: the rank.")
    lora_targets: LoraTargets | None = flag(
        None, "The modules that fresh adapters cover, as in q_proj,v_proj. Default: every projection in the blocks."
    )
    reference_ckpt_dir: PathText | None = flag(
        None, "The model that the KL penalty holds the actor near. Default: the actor as it starts."
    )
    initial_model_quant_ckpt: PathText | None = flag(
        None, "A GPTQ file of the reference model, which then runs in its place. Default: none."
    )

    eval_every: Count | None = flag(None, "Also evaluate after every this many rounds. Default: only after epochs.")
    report_to: Sinks | None = flag(None, "Also log to tensorboard, wandb, or both with a comma. Default: neither.")

    max_time: Seconds | None = flag(
        None, "Stop after this long, ready to resume: seconds, or as in 90m, 1h30m or 1:30:00. Default: no limit."
    )
    keep_last: Count | None = flag(None, "Keep only this many of the run's newest epoch-<k> folders. Default: all.")
    allow_changes: ChangeableFlags | None = flag(
        None, "Settings that may differ from those of the run that is resumed, as in lr,kl_coef. Default: none."
    )

    tensor_parallel_size: Count | None = flag(
        None,
        "Ranks that split one model between them; the rest is data parallel. "
        "Default: the largest number that divides the ranks and every model's heads.",
    )
    device: Annotated[str, Lowercase, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = flag(
        "auto", "auto (a GPU if there is one), cpu, cuda, or cuda:N."
    )
    dtype: Dtype = flag(
        "auto", "The frozen weights' type: auto (bf16 or else fp16 on a GPU, fp32 on a CPU), fp32, bf16, fp16."
    )
    quant_bits: QuantBits | None = flag(None, "Hold every frozen base in 8 or 4 bits. Default: in --dtype.")
    quant_group_size: GroupSize | None = flag(
        None, "How many weights share a scale; -1 is a whole row. Default: 32, or what a GPTQ file shows."
    )
    max_micro_tokens: Count | None = flag(
        None, "Tokens in one pass through a model. It changes memory and speed, not results. Default: by device."
    )
    max_cache_tokens: Count | None = flag(
        None, "The size of each rank's KV cache, which bounds the sequences sampled at once. Default: by device."
    )
    recompute: Annotated[Literal["auto", "on", "off"], Lowercase] = flag(
        "auto", "on runs each block twice in training, to keep far less. auto does so on a GPU that is short of memory."
    )
    cuda_graphs: bool = flag(
        False, "true replays decode steps as CUDA graphs, without tensor parallelism. Untested on a GPU."
    )
    overlap_uploads: bool = flag(
        False, "true pins the host's copy of each base, and uploads it while its first layers run. Untested on a GPU."
    )
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = flag(
        0, "Fixes the samples, the order of the data and fresh adapters."
    )

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        self._check_rewards()
        self._refuse_idle(critic_config_file="critic_ckpt_dir", eval_every="label_file", kl_target="kl_coef")
        if self.quant_group_size and not (self.quant_bits or self.initial_model_quant_ckpt):
            raise ValueError("--quant_group_size does nothing without --quant_bits. Give both or neither.")
        for name in ("lora_alpha", "lora_targets") if self.lora_rank == 0 else ():
            if getattr(self, name):
                raise ValueError(f"--{name} is for LoRA, but --lora_rank 0 trains all weights.")
        return self

    def _check_rewards(self) -> None:
        if not (self.reward_model_ckpt_dir or self.reward_fn or self.task):
            raise ValueError("There is no source of reward. Give --task, --reward_fn or --reward_model_ckpt_dir.")
        for_a_model = "reward_model_config_file", "reward_pooling", "reward_label", "reward_model_weight"
        self._refuse_idle(**dict.fromkeys(for_a_model, "reward_model_ckpt_dir"))
        self._refuse_idle(reward_fn_weight="reward_fn", grader_weight="task")
        if not any(self.reward_weights.values()):
            raise ValueError("Every source of reward has the weight 0. Give one of them another.")

    def _refuse_idle(self, **needs: str) -> None:
        for name, needed in needs.items():
            if getattr(self, name) != TrainConfig.model_fields[name].default and not getattr(self, needed):
                raise ValueError(f"--{name} does nothing without --{needed}. Give both or neither.")

    @model_validator(mode="after")
    def _check_algorithm(self) -> Self:
        if not self.has_critic and self.samples_per_prompt < 2:
            raise ValueError(
                f"--algorithm {self.algorithm} compares the responses to one prompt. "
                "Give --samples_per_prompt 2 or more; 4 to 16 are usual."
            )
        for name in () if self.has_critic else ("critic_ckpt_dir", "critic_warmup_rounds"):
            if getattr(self, name):
                raise ValueError(f"--algorithm {self.algorithm} has no critic. Leave --{name} out.")
        if self.kl_in_loss and self.kl_estimator == "k1":
            raise ValueError(
                "In the loss, --kl_estimator k1 has no gradient on average. Use k2 or k3, or --kl_placement reward."
            )
        return self

    @property
    def has_critic(self) -> bool:
        return self.algorithm == "ppo"

    @property
    def kl_in_loss(self) -> bool:
        return self.kl_placement == "loss" if self.kl_placement else self.algorithm == "grpo"

    @property
    def reward_weights(self) -> dict[str, float]:
        """Of the sources that score each response. A model or function of weight 0 is only logged."""
        weights = {"model": self.reward_model_weight} if self.reward_model_ckpt_dir else {}
        weights |= {"function": self.reward_fn_weight} if self.reward_fn else {}
        grader = float(not weights) if self.grader_weight is None else self.grader_weight
        return weights | ({"grader": grader} if grader else {})

    def was_given(self, flag: str) -> bool:
        return flag in self.model_fields_set
