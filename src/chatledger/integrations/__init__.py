"""Agent frameworks. Each module needs the extra of its name, and is imported only by its user."""
