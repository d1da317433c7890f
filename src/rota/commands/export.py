"""`rota export`: writing a checkpoint in the form that another program reads, and checking the result."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from rota.checkpointing.model_card import CARD_FILE, ModelCard
from rota.checkpointing.origin import find_origin
from rota.config.export import ExportConfig
from rota.data.tokenizer_loading import add_hugging_face_form
from rota.data.tokenizers import Tokenizer
from rota.engine.loading import Pins, find_tokenizer, open_flag, stop_ids
from rota.engine.probe import probe
from rota.errors import RotaError, explaining_paths
from rota.log import logger
from rota.model.adapter import AdapterWeights
from rota.model.layout import EMBEDDING, OUTPUT
from rota.model.quantised import Quantisation
from rota.parallel.device import DTYPES
from rota.run_dir import atomic
from rota.run_dir.manifest import Manifest, without_quantisation
from rota.run_dir.paths import check_can_be_made
from rota.weights.base import BaseWeights
from rota.weights.checkpoint import Checkpoint, open_checkpoint
from rota.weights.huggingface import write_generation_config, write_hugging_face
from rota.weights.merging import merged
from rota.weights.meta_writer import meta_params, write_meta
from rota.weights.peft import TEXT_MODEL, write_adapter
from rota.weights.publishing import check_login, push

_PROBE_TEXT = (
    "What is 8 + 6? The answer is 14. A train leaves at noon and covers 120 km in two hours, so its speed is 60 km "
    "an hour. Please explain, step by step, why the sky is blue, and then write a short and friendly reply."
)
_PROBE_TOKENS = 64
_TOLERANCE = 1e-3  # of the largest value: merging reorders sums, and a deep model magnifies that
_ENOUGH_SURVIVES = 0.9


def export(config: ExportConfig) -> None:
    """Write the export into a draft folder, read it back, and only then rename it to --out_dir."""
    out_dir = Path(config.out_dir)
    with explaining_paths():
        check_can_be_made("out_dir", out_dir)
        if out_dir.exists() and any(out_dir.iterdir()):
            raise RotaError(f"--out_dir {out_dir} is not empty. Choose another, or move it away.")
        if out_dir.resolve() == Path.cwd() or out_dir.resolve().is_mount():
            raise RotaError(f"--out_dir {out_dir} cannot be replaced in one step. Name a new folder inside it.")
        job = _Export.open(config)
        card = job.card()
    if config.push_to_hub:
        check_login()
    notes: list[str] = []

    def write_and_check(draft: Path) -> None:
        draft.mkdir()
        job.write(draft)
        (draft / CARD_FILE).write_text(card.text(), encoding="utf-8", errors="backslashreplace")
        if config.format == "hf" and not add_hugging_face_form(draft, _PROBE_TEXT):
            logger.warning(
                "transformers would read this tokenizer.model otherwise than SentencePiece does. Use the latter."
            )
        notes.extend(job.check(open_checkpoint(str(draft))))
        if out_dir.exists():
            out_dir.resolve().rmdir()  # which fails if something has been put there since

    atomic.write(out_dir.resolve(), write_and_check)
    logger.info("\n".join([f"Exported to {out_dir}, with a model card in {CARD_FILE}.", *notes, *card.notes]))
    if job.manifest.run_id and not card.origin:
        logger.warning(
            "The model card has no recipe and no results, because the run's folder was not found. Give --run_dir."
        )
    if config.push_to_hub:
        if config.format == "peft" and not job.base.location.revision:
            logger.warning(
                f"The upload names the adapter's base by its path, {job.base.location.name}, which other machines lack."
            )
        logger.info(f"Uploaded to {push(out_dir, config.push_to_hub, private=config.private)}")


@dataclass(frozen=True)
class _Export:
    """A checkpoint that has been opened for export."""

    config: ExportConfig
    source: Checkpoint
    base: BaseWeights  # as the adapter was trained on it
    adapter: AdapterWeights
    tokenizer: Tokenizer
    manifest: Manifest
    dtype: torch.dtype

    @classmethod
    def open(cls, config: ExportConfig) -> "_Export":
        pins = Pins()
        source = open_flag("ckpt_dir", config.ckpt_dir, config.config_file, pins)
        base = source.base
        adapter = source.adapter
        if adapter.head:
            adapter = adapter.as_scorer(base.spec.embedding_size)
        elif not base.has_output:
            raise RotaError(f"--ckpt_dir {config.ckpt_dir} lacks {OUTPUT} weights, and has no value head either.")
        if config.format == "peft" and not adapter.loras:
            raise RotaError(f"--ckpt_dir {config.ckpt_dir} is a whole model, and has no adapter. Use --format hf.")
        if config.format == "meta":
            meta_params(base)
            if config.shards > base.spec.hidden_size:
                raise RotaError(f"--shards is above the model's hidden size, {base.spec.hidden_size}. Lower it.")
        stored = base.tensors[f"{EMBEDDING}.weight"].read().dtype
        dtype = DTYPES.get(config.dtype, stored if stored in DTYPES.values() else torch.float32)
        manifest = source.manifest or Manifest(base_fingerprint="", base_config={})
        quantisation = Quantisation.of(manifest.prompting.get("quant_bits"), manifest.prompting.get("quant_group_size"))
        if quantisation and config.format != "peft":
            base = base.quantised(quantisation)
        tokenizer = find_tokenizer(config.tokenizer_path, source, config.ckpt_dir, pins)
        return cls(config, source, base, adapter, tokenizer, manifest, dtype)

    def write(self, folder: Path) -> None:
        head = self.adapter.head
        prompting = self.manifest.prompting
        stops = sorted(stop_ids(self.tokenizer, self.source))
        if self.config.format == "peft":
            base = self.base
            write_adapter(folder, self.adapter, base)
        else:
            base = merged(self.base, self.adapter.loras, self.dtype)
            prompting = without_quantisation(prompting)
            if self.config.format == "meta":
                write_meta(folder, base, head, self.dtype, self.config.shards)
            else:
                write_hugging_face(folder, base, head, self.dtype, stops)
        self.tokenizer.save(folder, self._chat_template())
        if not head:
            write_generation_config(folder, stops, prompting)
        Manifest(
            base_fingerprint=base.fingerprint(),
            base_config=dict(base.config.values),
            value_bias=head.bias if head else 0.0,
            prompting=prompting,
            today=self.manifest.today,
            is_verifier=self.source.is_verifier if head else None,
            pooling=self.manifest.pooling,
        ).write(folder)

    def check(self, written: Checkpoint) -> list[str]:
        """Refuse an export that differs from the model by more than its dtype's rounding. Return notes on both."""
        spec = self.base.spec
        loras = self.adapter.loras
        head = self.adapter.head
        tokens = [token for token in self.tokenizer.encode(_PROBE_TEXT) if token < spec.vocab_size]
        tokens = tokens[: min(_PROBE_TOKENS, spec.context)]
        trained = probe(self.base, self.adapter, tokens)
        found = probe(written.base, written.adapter, tokens)
        is_rounded = self.config.format != "peft" and self.dtype != torch.float32
        expected = trained
        if is_rounded:
            rounded_head = head and replace(head, weight=head.weight.to(self.dtype).float())
            expected = probe(merged(self.base, loras, self.dtype), AdapterWeights(head=rounded_head), tokens)
        gap = (found - expected).abs().max().item()
        if not gap <= _TOLERANCE * max(expected.abs().max().item(), 1):
            raise RotaError(
                f"The export differs from {self.config.ckpt_dir} by {gap:.2g} when it is read back, and is discarded. "
                "If its weights exceed what fp16 holds, use --dtype fp32."
            )
        what = "scores" if head else "log-probabilities"
        notes = [f"Read back, it gives the expected {what} within {gap:.1g}."]
        if is_rounded and loras:
            start = probe(self.base, AdapterWeights(head=head), tokens)
            notes += self._survival(trained - start, found - start, what)
        elif is_rounded and (moved := (found - trained).abs().max().item()) > gap:
            notes.append(f"Rounding to 16 bits has moved them by up to {moved:.2g}.")
            if self.manifest.run_id:
                logger.warning(
                    "Training moves most weights by less than 16 bits can hold. Evaluate the export, or keep fp32."
                )
        return notes

    def card(self) -> ModelCard:
        config = self.config
        run_dir = Path(config.run_dir) if config.run_dir else None
        origin = find_origin(self.source.folders[0], self.manifest.run_id, run_dir)
        base: str | None = self.source.base.location.name
        base_is_on_hub = self.source.base.location.revision is not None
        if self.manifest.run_id and not self.adapter.loras:  # all weights were trained, so only the run knows its base
            base = origin.start if origin else None
            base_is_on_hub = origin is not None and base in origin.hub_models
        return ModelCard(
            name=config.push_to_hub or Path(config.out_dir).resolve().name,
            format=config.format,
            base=base,
            base_is_on_hub=base_is_on_hub,
            is_policy=self.adapter.head is None,
            origin=origin,
            notes=self._caveats(),
        )

    def _caveats(self) -> list[str]:
        """Return notes on what another program will do differently from Rota."""
        head = self.adapter.head
        prompting = self.manifest.prompting
        notes = []
        if head and head.bias:
            notes.append(f"Other programs' heads have no bias: add {head.bias:.6g} to their scores. Rota does so.")
        if head and self.source.pooling == "mean" and self.config.format != "meta":
            notes.append("Its reward is the mean score over the response, where transformers reads the last token's.")
        if head and self.base.spec.modules and not _transformers_has(self.base.family.classifier_class):
            notes.append("transformers has no classifier for this family of models, so only Rota can load this export.")
        if not head and self.config.format == "peft" and any(TEXT_MODEL in name for name in self.adapter.loras):
            notes.append("Its base has a vision tower. For PEFT, load that base with AutoModelForImageTextToText.")
        if not head and (template := prompting.get("prompt_template")):
            notes.append(f"It was trained on prompts of the form {template!r}, which a server will not add.")
        for flag in "chat_template_kwargs", "stop":
            if not head and prompting.get(flag):
                value = json.dumps(prompting[flag], ensure_ascii=False)
                notes.append(f"It was trained with --{flag} {value}. Give a server the same in each request.")
        if self.config.format == "peft" and prompting.get("quant_bits"):
            notes.append(f"It was trained on a base in {prompting['quant_bits']} bits. --format hf keeps that base.")
        if self.config.format == "peft" and self.base.is_meta:
            notes.append("Its base is Meta's shards. PEFT needs them exported with --format hf.")
        return notes

    def _survival(self, effect: torch.Tensor, kept: torch.Tensor, what: str) -> list[str]:
        """Return a note on how much of the adapter's effect is left after rounding, and how much noise was added."""
        if not effect.any():
            return []
        share = (effect * kept).sum().item() / effect.square().sum().item()
        noise = ((kept - share * effect).norm() / effect.norm()).item()
        if share < _ENOUGH_SURVIVES or noise > 0.5:
            logger.warning("Rounding has taken a part of the training away. Use --dtype fp32, or --format peft.")
        return [
            f"{share:z.0%} of the adapter's effect on the {what} survived the merge into 16 bits, "
            f"and rounding added noise of {noise:.0%} of that effect."
        ]

    def _chat_template(self) -> str | None:
        """Return the chat template, with the run's system prompt as its default system turn."""
        template = self.tokenizer.chat_template
        system = self.manifest.prompting.get("system_prompt")
        if not template or system is None:
            return template
        turn = json.dumps({"role": "system", "content": system}, ensure_ascii=False)
        opening = f"{{% if messages[0]['role'] != 'system' %}}{{% set messages = [{turn}] + messages %}}{{% endif %}}\n"
        return template if template.startswith(opening) else opening + template


def _transformers_has(class_name: str) -> bool:
    import transformers  # which is slow to import, and not needed for Rota's own decoder

    return hasattr(transformers, class_name)
