"""Our settings by their names in PEFT, TRL and OpenAI's API, where the closest spelling would be another setting."""

OTHERS_NAMES = {
    **dict.fromkeys(("r", "lora_r", "lora_rank"), "rank"),
    **dict.fromkeys(("num_train_epochs", "num_epochs", "n_epochs"), "max_epochs"),
    **dict.fromkeys(("data", "dataset", "train_dataset"), "train"),
    **dict.fromkeys(("model", "model_name", "model_name_or_path"), "base"),
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "learning_rate": "lr",
    "target_modules": "targets",
    "eval_dataset": "val",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "accumulate_grad_batches",
    "max_seq_length": "max_length",
    **dict.fromkeys(("max_tokens", "max_completion_length"), "max_new_tokens"),
    "reward_funcs": "rewards",
}
