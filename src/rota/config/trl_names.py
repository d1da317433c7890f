"""What to tell a user who gives a setting of TRL's, or of PEFT's or Unsloth's, in place of one of Rota's flags."""

import re
from collections.abc import Collection

# Each row has some names, separated by spaces, and the advice for them. A name may be in several rows, because the
# commands have different flags. A command gives the first advice that mentions only flags which it has.
ADVICE = (
    # Models
    ("model model_name model_name_or_path", "Use --actor_ckpt_dir."),
    ("model model_name model_name_or_path", "Use --ckpt_dir."),
    ("ref_model", "Use --reference_ckpt_dir."),
    ("ref_model", "Leave it out. Where a reference is needed, it is the model as it starts."),
    ("value_model", "Use --critic_ckpt_dir."),
    ("teacher_model teacher_model_name_or_path", "Use --teacher_ckpt_dir, and set --algorithm to distill."),
    ("processing_class tokenizer", "Use --tokenizer_path, or leave it out to get the model's own tokenizer."),
    ("args", "Give each of its settings as a separate keyword."),
    # Adapters and number types
    ("peft_config", "Use --lora_rank, --lora_alpha and --lora_targets."),
    ("use_peft", "Leave it out. An adapter is trained unless --lora_rank is 0."),
    ("r lora_r", "Use --lora_rank."),
    ("target_modules lora_target_modules", "Use --lora_targets."),
    ("lora_dropout disable_dropout", "Leave it out. Rota trains without dropout."),
    ("task_type lora_task_type", "Leave it out. It follows from the command."),
    ("bf16", "Set --dtype to bf16."),
    ("fp16", "Set --dtype to fp16."),
    ("torch_dtype", "Use --dtype."),
    ("load_in_4bit", "Set --quant_bits to 4."),
    ("load_in_8bit", "Set --quant_bits to 8."),
    ("quantization_config", "Use --quant_bits."),
    ("model_init_kwargs", "Use --dtype and --quant_bits."),
    # Data
    ("train_dataset", "Use --train_file."),
    ("eval_dataset", "Use --label_file."),
    ("dataset_name dataset_config dataset_train_split", "Set --train_file to hf://datasets/OWNER/NAME[:CONFIG]@SPLIT."),
    ("dataset_test_split", "Set --label_file to hf://datasets/OWNER/NAME[:CONFIG]@SPLIT."),
    ("chat_template_path", "Use --chat_template."),
    ("dataset_text_field", "Use --prompt_key and --response_key. A record needs both a prompt and a response."),
    ("completion_only_loss assistant_only_loss", "Leave it out. Only responses are trained on."),
    ("packing padding_free", "Leave it out. Sequences are always packed, without padding."),
    ("remove_unused_columns", "Leave it out. A record keeps all its fields."),
    ("max_length max_seq_length", "Use --max_seq_len. A record that is too long is left out, and not cut short."),
    ("max_prompt_length", "Use --max_seq_len, which limits the prompt and the response together."),
    # Sampling
    ("num_generations", "Use --samples_per_prompt."),
    ("max_completion_length response_length", "Use --max_new_tokens."),
    ("generation_batch_size", "Use --rollout_size, which counts a round's prompts and not its responses."),
    ("steps_per_generation", "Use --rollout_size and --max_batch_size, from which a round's steps follow."),
    ("generation_kwargs", "Use --temperature, --top_k, --top_p, --min_p and --stop."),
    ("repetition_penalty", "Leave it out. Rota samples from the policy's own distribution, so penalise with a reward."),
    (
        "use_vllm vllm_mode vllm_gpu_memory_utilization fast_inference",
        "Leave it out. Rota samples with the model that it trains.",
    ),
    # Rewards
    ("reward_funcs", "Use --reward_fn for functions, and --reward_model_ckpt_dir for a model."),
    ("reward_model reward_model_name_or_path", "Use --reward_model_ckpt_dir."),
    ("environment_factory", "Use --env, which takes a class with the methods reset and step."),
    ("max_tool_calling_iterations", "Use --max_turns, which also counts the last answer."),
    ("reward_weights", "Use --reward_fn_weight."),
    ("missing_eos_penalty", "Use --truncation_penalty."),
    # The objective
    ("beta", "Use --kl_coef."),
    ("epsilon cliprange", "Use --clip_range."),
    ("epsilon_high", "Use --clip_range_high. For cispo, give TRL's value minus 1."),
    ("cliprange_value", "Use --value_clip."),
    ("lam", "Use --gae_lambda."),
    ("vf_coef", "Use --value_coef, and set --critic to shared. A separate critic has only --critic_lr."),
    (
        "loss_type",
        "Use --algorithm for a paper's whole method, or --loss_aggregation and --policy_loss for its loss alone.",
    ),
    ("loss_type", "Leave it out. This command has no choice of loss."),
    ("label_smoothing", "Leave it out. Rota's losses have no label smoothing."),
    ("importance_sampling_level", "For one ratio per sequence, set --policy_loss to gspo."),
    ("scale_rewards", "Use --scale_advantages, which takes group, batch or none."),
    ("mask_truncated_completions", "Use --mask_truncated."),
    ("num_iterations num_ppo_epochs", "Use --inner_epochs."),
    # The optimizer
    ("learning_rate", "Use --lr."),
    ("lr_scheduler_type", "Use --lr_schedule."),
    ("warmup_steps warmup_ratio", "Use --lr_warmup_steps, which takes a number of steps."),
    ("warmup_steps warmup_ratio", "Use --lr_warmup_rounds, which takes a number of rounds."),
    (
        "per_device_train_batch_size gradient_accumulation_steps",
        "Use --max_batch_size, which is the batch of one optimizer step over all devices. "
        "To save memory, lower --max_micro_tokens.",
    ),
    ("per_device_eval_batch_size", "Leave it out. To save memory, lower --max_micro_tokens."),
    ("optim adam_beta1 adam_beta2 adam_epsilon", "Leave it out. The optimizer is always AdamW, with PyTorch's betas."),
    ("gradient_checkpointing use_gradient_checkpointing", "Use --recompute, which takes auto, on or off."),
    # The run
    ("output_dir", "Use --save_dir."),
    ("output_dir", "Use --out_dir."),
    ("output_dir", "Use --log_dir."),
    ("num_train_epochs", "Use --epochs."),
    ("max_steps", "Use --max_rounds. A round samples --rollout_size prompts, and may take several steps on them."),
    ("max_steps", "Use --max_rounds. A round has as many steps as --save_every says."),
    ("eval_steps eval_strategy", "Use --eval_every, which takes a number of rounds."),
    ("save_steps save_strategy", "Use --save_every, which counts rounds of --rollout_size prompts, or takes a time."),
    ("logging_steps", "Leave it out. Every round of --rollout_size prompts is logged."),
    ("save_steps save_strategy logging_steps", "Use --save_every, which sets the steps between saves and log lines."),
    ("save_total_limit", "Use --keep_last."),
    ("log_completions", "Leave it out. Every response is written to the folder rollouts in --log_dir."),
    ("resume_from_checkpoint", "Leave it out. The same command resumes the run."),
    ("use_cpu", "Set --device to cpu."),
    ("data_seed random_state", "Use --seed."),
)


def advice_for(name: str, flags: Collection[str]) -> str | None:
    """Return the advice for one of TRL's names in a command that has these flags, or None if there is none."""
    for names, advice in ADVICE:
        if name in names.split() and all(flag in flags for flag in re.findall(r"--(\w+)", advice)):
            return advice
    return None
