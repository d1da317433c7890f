"""torchrun, with ranks that are forks of the launcher. The slow imports then happen once, and not once per process."""

import sys

import torch._dynamo  # noqa: F401 (the first optimizer imports it)
import transformers
from torch.distributed.run import main  # noqa: TID251

if __name__ == "__main__":
    _ = transformers.AutoTokenizer  # transformers imports a class at its first use
    main(["--start-method=fork", "--run-path", *sys.argv[1:]])
