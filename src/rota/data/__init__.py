"""From the user's files to token ids."""
