"""One decoder that both samples and trains. docs/architecture.md has the legend of shapes."""
