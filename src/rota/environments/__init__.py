"""Episodes of several turns: environments, tools, and the code that plays them while the engine samples."""
