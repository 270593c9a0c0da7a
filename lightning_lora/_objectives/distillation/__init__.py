"""Knowledge distillation from a teacher model."""
