"""A step of GRPO, against TRL's GRPOTrainer."""
