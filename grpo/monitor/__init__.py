"""Shows people a run: its metrics, its warnings and its console."""
