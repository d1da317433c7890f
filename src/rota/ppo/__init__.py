"""The arithmetic of PPO, as pure tensor functions. docs/architecture.md has the legend of shapes."""
