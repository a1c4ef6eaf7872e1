"""Knowledge distillation: a student learns from a teacher's outputs and features, beside the labels."""
