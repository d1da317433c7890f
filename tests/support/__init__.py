"""Tiny checkpoints and oracles. They are made with transformers, PEFT and SentencePiece, never with Rota."""
