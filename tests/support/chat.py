"""A tiny chat model whose tokenizer has a token for each byte, and the tokens that the commands would train it on."""

from datetime import date

import tokenizers
import transformers

from rota.config.resolve import resolve, resolve_config
from rota.config.supervised import DpoConfig, RewardModelConfig, SftConfig
from rota.data.tokenizers import HuggingFaceTokenizer
from rota.trainer.plan import make_plan
from rota.trainer.supervised.dpo import DpoTask
from rota.trainer.supervised.plan import make_supervised_plan
from rota.trainer.supervised.reward_model import RewardModelTask
from rota.trainer.supervised.sft import SftTask
from tests.support.checkpoints import llama, save

SPECIAL = ["<|pad|>", "<|open|>", "<|close|>", "<|other|>"]
OPEN, CLOSE, OTHER = 1, 2, 3
_COMMANDS = {"sft": (SftConfig, SftTask), "reward": (RewardModelConfig, RewardModelTask), "dpo": (DpoConfig, DpoTask)}


def template(assistant="{{ m.content }}", opening="", closing="<|close|>"):
    """Return a chat template. `assistant` renders an assistant's message, and `opening` starts a response."""
    return (
        "{% for m in messages %}<|open|>{{ m.role }}:"
        f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"{closing}{{% endfor %}}{{% if add_generation_prompt %}}<|open|>assistant:{opening}{{% endif %}}"
    )


def byte_tokenizer(chat_template=None, special=()):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({text: n for n, text in enumerate(SPECIAL + alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens([*SPECIAL, *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|open|>", eos_token="<|close|>", chat_template=chat_template
    )


def wrapped(tokenizer):
    """Return a tokenizer of transformers as Rota loads it."""
    ours = HuggingFaceTokenizer(None, tokenizer)
    ours.today = date(2025, 1, 1)
    return ours


def chat_model(folder, chat_template=None, special=()):
    return save(folder, llama(vocab_size=264), byte_tokenizer(chat_template or template(), special))


def rl_plan(model, records, **flags):
    needed = {"actor_ckpt_dir": model, "train_file": records, "log_dir": model.parent / "run", "device": "cpu"}
    reward = {} if flags.keys() & {"reward_fn", "judge_url", "reward_model_ckpt_dir"} else {"task": "exact"}
    return make_plan(resolve_config(needed | reward | flags))


def supervised_plan(command, model, records, **flags):
    config, task = _COMMANDS[command]
    needed = {"ckpt_dir": model, "train_file": records, "save_dir": model.parent / "run", "device": "cpu"}
    return make_supervised_plan(resolve(config, needed | flags), task)


def prompt_texts(plan):
    return [plan.prompt_format.tokenizer.spell(prompt.ids) for prompt in plan.training_set]


def turn(role, content, **others):
    return {"role": role, "content": content, **others}
