"""The command line. It answers --help and checks flags before anything imports torch."""
