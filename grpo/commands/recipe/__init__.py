"""Chooses what `grpo init` writes: the columns, the kind of task, and the settings that suit it and the model."""
