"""Llama 3's tokenizer.model: byte strings and their ranks, and nothing else. The rest is Llama 3's by convention."""

import base64
import re
from pathlib import Path
from typing import Any

from rota.errors import RotaError

BOS, EOS = "<|begin_of_text|>", "<|end_of_text|>"
TURN_ENDS = ("<|eom_id|>", "<|eot_id|>")

_LINE = re.compile(rb"([A-Za-z0-9+/]+=*) (\d+)\s")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_SPECIAL_COUNT = 256
_NAMED = {
    **{0: BOS, 1: EOS, 4: "<|finetune_right_pad_id|>", 6: "<|start_header_id|>", 7: "<|end_header_id|>"},
    **{8: TURN_ENDS[0], 9: TURN_ENDS[1], 10: "<|python_tag|>"},
}


def is_tiktoken(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_LINE.match(file.read(100)))


def convert(path: Path) -> Any:
    """As a Hugging Face tokenizer, which is also the form that checkpoints and servers want."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    ranks = {"".join(letters[byte] for byte in token): rank for token, rank in _read(path).items()}
    # tiktoken joins the two neighbours whose union has the lowest rank, so each cut of a token is a merge.
    cuts = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    core = Tokenizer(models.BPE(ranks, [cut for cut in cuts if all(p in ranks for p in cut)], ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    reserved = (f"<|reserved_special_token_{number}|>" for number in range(_SPECIAL_COUNT))
    core.add_special_tokens([_NAMED.get(place) or next(reserved) for place in range(_SPECIAL_COUNT)])
    core.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, len(ranks))])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=BOS, eos_token=EOS)


def _read(path: Path) -> dict[bytes, int]:
    try:
        ranks = {base64.b64decode(token): int(rank) for token, rank in _LINE.findall(path.read_bytes() + b"\n")}
    except ValueError:
        ranks = {}
    if sorted(ranks.values()) != list(range(len(ranks))) or not all(bytes([byte]) in ranks for byte in range(256)):
        raise RotaError(f"{path} is a tiktoken file with tokens missing. Copy or download it again.")
    return ranks
