"""`rota sft` and `rota reward`: one model learns from a file. They share a loop, and differ in their course."""
