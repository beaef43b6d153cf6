"""What the learner and the embedded generator both need of a Hugging Face model."""
