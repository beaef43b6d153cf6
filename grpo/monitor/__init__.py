"""What people see of a run: its folder, its metrics and its console."""
