"""Says which setting to write in place of one of TRL's or verl's."""

_THEIRS = {
    "model.name": "model_name_or_path path",
    "model.lora": "peft_config use_peft lora_r lora_rank lora_alpha",
    "model.dtype": "bf16 torch_dtype",
    "data.train": "train_dataset dataset_name train_files",
    "data.eval": "eval_dataset val_files",
    "data.prompt": "prompt_key",
    "data.max_prompt_tokens": "max_prompt_length",
    "data.chat_template_args": "chat_template_kwargs apply_chat_template_kwargs",
    "rewards": "reward_funcs reward_weights custom_reward_function",
    "environment.use": "environment_factory",
    "environment.max_turns": "max_tool_calling_iterations max_assistant_turns",
    "rollout.group_size": "num_generations n",
    "rollout.max_new_tokens": "max_completion_length max_response_length response_length",
    "rollout.truncated": "mask_truncated_completions",
    "rollout.drop_flat_groups": "filter_groups",
    "generator.backend": "use_vllm",
    "generator.gpu_memory": "vllm_gpu_memory_utilization gpu_memory_utilization",
    "generator.tensor_parallel": "vllm_tensor_parallel_size tensor_model_parallel_size",
    "learner.lr": "learning_rate",
    "learner.steps": "max_steps total_training_steps",
    "learner.epochs": "num_train_epochs total_epochs",
    "learner.groups_per_step": "train_batch_size generation_batch_size gradient_accumulation_steps",
    "learner.updates_per_step": "ppo_mini_batch_size steps_per_generation",
    "learner.micro_batch_tokens": "per_device_train_batch_size ppo_micro_batch_size_per_gpu ppo_max_token_len_per_gpu",
    "learner.kl_coef": "beta kl_loss_coef use_kl_loss",
    "learner.loss": "loss_type",
    "learner.clip_low": "epsilon clip_ratio clip_ratio_low",
    "learner.clip_high": "epsilon_high clip_ratio_high",
    "learner.advantage_scaling": "scale_rewards norm_adv_by_std_in_grpo",
    "learner.normalization": "loss_agg_mode",
    "learner.schedule": "lr_scheduler_type",
    "learner.warmup_steps": "warmup_ratio lr_warmup_steps",
    "learner.max_grad_norm": "grad_clip",
    "learner.activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "eval.every": "eval_steps test_freq",
    "checkpoint.every": "save_steps save_freq",
    "checkpoint.keep": "save_total_limit",
    "service.wandb": "report_to logger",
    "run.dir": "output_dir default_local_dir",
}
_OURS = {theirs: ours for ours, names in _THEIRS.items() for theirs in names.split()}
_SECTIONS = ("actor_rollout_ref", "algorithm", "trainer")  # verl's


def our_key_for(name: str) -> str | None:
    """Returns a sentence that says what to write in place of this key, if it is one of theirs."""
    if name in _SECTIONS:
        return "That is a section of verl's; docs/how-to/from-trl-or-verl.md has our keys for it."
    return f"Did you mean {_OURS[name]}?" if name in _OURS else None
