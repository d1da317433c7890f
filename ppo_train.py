"""`rota train` as a script: python ppo_train.py FLAGS, or torchrun --nproc_per_node N ppo_train.py FLAGS."""

import sys

from rota.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
