"""What the repositories do: a module for each feature, with its SQL beside its rules."""
