"""A round on random weights of a real model's shape, on a GPU or a CPU. It downloads nothing."""

import argparse
import json
import random
import tempfile
from pathlib import Path

import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from rota.model.layout import base_weights
from rota.model.memory import footprint
from rota.weights.meta import NAMES, read_params
from rota.weights.settings import Settings
from workloads import measure, print_header, print_row

CONFIG = Path(__file__).parents[2] / "config"


def save_random_models(params: Settings, folder: Path) -> dict[str, str]:
    """An actor, and a reward model with a base of its own that is the critic too, as Meta shards."""
    spec = read_params(params)
    state = {
        NAMES.tensor(name): torch.empty(weight.shape, dtype=torch.bfloat16).normal_(len(weight.shape) == 1, 0.02)
        for name, weight in base_weights(spec).items()
    }
    words = tokenizers.models.WordLevel({str(token): token for token in range(spec.vocab_size)}, unk_token="0")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="0").save_pretrained(folder / "actor")
    (folder / "reward_model").mkdir()
    torch.save(state, folder / "actor" / "consolidated.00.pth")
    state["v_head.weight"] = state.pop("output.weight")[:1].clone()
    torch.save(state, folder / "reward_model" / "consolidated.00.pth")
    for role in "actor", "reward_model":
        (folder / role / "params.json").write_text(json.dumps(params.values))
    return {f"{role}_ckpt_dir": str(folder / role) for role in ("actor", "reward_model")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, as --name=value, go to Rota.")
    parser.add_argument("shape", choices=sorted(file.stem for file in CONFIG.glob("*.json")))
    parser.add_argument("--layers", type=int, nargs="+", default=[None], help="fewer than the shape has")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--prompt_tokens", type=int, default=512)
    parser.add_argument("--response_tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=2, help="the last is timed; the first reads the files")
    parser.add_argument("--gpu_gb", type=float, help="use no more of the GPU than a card of this size has")
    arguments, rest = parser.parse_known_args()
    given = dict(word.removeprefix("--").split("=", 1) for word in rest)
    shape = Settings.read(CONFIG / f"{arguments.shape}.json")
    draw, vocabulary = random.Random(0), range(1, shape.count("vocab_size"))
    prompts = [
        " ".join(map(str, draw.choices(vocabulary, k=arguments.prompt_tokens))) for _ in range(arguments.prompts)
    ]
    flags = {"train_file": [{"instruction": text} for text in prompts], "max_new_tokens": arguments.response_tokens}

    print_header("Layers", "Generate, s", "Score, s", "Train, s", "Tokens/s", "Product rate", "Peak, MB", "Budgets")
    for layers in arguments.layers:
        params = Settings({**shape.values, "n_layers": layers or shape.count("n_layers")}, shape.where)
        with tempfile.TemporaryDirectory() as name:
            models = save_random_models(params, Path(name))
            job = {
                "flags": models | flags | {"dtype": "bf16", "rollout_size": "all"} | given,
                "lengths": [arguments.response_tokens] * arguments.prompts,
                "rounds": arguments.rounds,
                "gpu_gb": arguments.gpu_gb,
            }
            result = measure("rota_round.py", job, Path(name))
        seconds = result["seconds"]
        print_row(
            params.count("n_layers"),
            *(f"{seconds[phase]:.1f}" for phase in ("generate", "score", "train")),
            round(result["tokens"] / seconds["total"]),
            f"{result['flops'] / seconds['total'] / result['product_rate']:.0%}",
            round(result["peak_mb"]),
            " ".join(map(str, result["budgets"].values())),
        )
    print(f"\nCalculated bytes for the whole shape in bf16: {footprint(read_params(shape), 16, 2)}")


if __name__ == "__main__":
    main()
