"""Open the checkpoint that a `*_ckpt_dir` flag names, whatever its format.

Opening checks the tensors' shapes, but does not load the base weights.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from rota.config.text import read_json_object
from rota.config.values import ModelImpl, Pooling
from rota.errors import RotaError, first_few
from rota.model.adapter import AdapterWeights, HeadWeights
from rota.run_dir.manifest import Manifest
from rota.weights import peft
from rota.weights.base import BaseWeights
from rota.weights.heads import TRL_HEAD
from rota.weights.hub import Location, Locator
from rota.weights.huggingface import hugging_face_config, open_hugging_face, weight_files
from rota.weights.meta import open_meta, shard_files
from rota.weights.settings import Settings
from rota.weights.shared_head import read_shared_head


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint: a base model, and any LoRA factors and scalar head that go on top of it."""

    base: BaseWeights
    adapter: AdapterWeights  # empty for a plain language model
    folders: tuple[Path, ...]  # the folders to search for its tokenizer, in order
    manifest: Manifest | None = None  # its rota.json, if Rota wrote the checkpoint
    policy_head: HeadWeights | None = None  # a value head that a language model has beside its LM head
    adapter_name: str | None = None  # the adapter's path or hub id as it was given, if it is stored apart from the base

    def as_scorer(self) -> "Checkpoint":
        """Return the checkpoint for use as a critic or reward model. A policy's value head then becomes its head."""
        head = self.adapter.head or (self.policy_head and replace(self.policy_head, is_shared=False))
        return replace(self, adapter=replace(self.adapter, head=head))

    @property
    def is_verifier(self) -> bool:
        """Whether this is a reward model in the style of llama-rlhf's verifiers, which use no chat template.

        The manifest decides if it records this. Otherwise, every checkpoint in Meta's format counts as one.
        """
        recorded = self.manifest.is_verifier if self.manifest else None
        return self.base.is_meta if recorded is None else recorded

    @property
    def pooling(self) -> Pooling:
        """The pooling of per-token scores that the scalar head was trained with."""
        if self.manifest and self.manifest.pooling:
            return self.manifest.pooling
        return "mean" if self.is_verifier else "last"

    @property
    def stop_ids(self) -> set[int]:
        """The ids of the tokens that end a response, from the manifest, generation_config.json or the model's config.

        Rota takes nothing else from generation_config.json, because its sampling settings would skew the rollouts.
        """
        if self.manifest and self.manifest.stop_ids:
            return set(self.manifest.stop_ids)
        files = [path for folder in self.folders if (path := folder / "generation_config.json").is_file()]
        generation = read_json_object(files[0]) if files else {}
        config = self.base.config.values
        of_text_model = (config.get("text_config") or {}).get("eos_token_id")
        ids = generation.get("eos_token_id", config.get("eos_token_id", of_text_model))
        return {ids} if isinstance(ids, int) else set(ids or [])


def open_checkpoint(
    name: str, config_file: str | None = None, locator: Locator | None = None, model_impl: ModelImpl = "auto"
) -> Checkpoint:
    """Open a Hugging Face model, Meta's shards or a PEFT adapter, given as a folder or a hub id.

    `config_file` replaces the base model's own config.json or params.json.
    """
    locator = locator or Locator()
    location = locator.locate(name)
    config = Settings.read(Path(config_file)) if config_file else None
    if (location.folder / peft.CONFIG_FILE).is_file():
        checkpoint = replace(_open_adapter(location, config, locator, model_impl), adapter_name=name)
    else:
        checkpoint = _open_model(location, config, model_impl)
    checkpoint.base.close()
    manifest = Manifest.read(location.folder)
    if manifest is None:
        return checkpoint
    head = _in_raw_units(checkpoint.adapter.head, manifest)
    shared_head = _in_raw_units(read_shared_head(location.folder, checkpoint.base.spec), manifest)
    return replace(
        checkpoint,
        adapter=replace(checkpoint.adapter, head=head),
        manifest=manifest,
        policy_head=shared_head or checkpoint.policy_head,
    )


def _in_raw_units(head: HeadWeights | None, manifest: Manifest) -> HeadWeights | None:
    """Return a head that gives raw scores. As Rota saves it, it predicts `(score - mean) / std`."""
    if head is None:
        return None
    std = manifest.reward_deviation
    return replace(head, weight=head.weight * std, bias=manifest.value_bias * std + manifest.reward_mean)


def open_gptq_file(path: Path, original: Checkpoint, group_size: int | None) -> Checkpoint:
    """Open a single file of GPTQ weights.

    Such a file has no config or tokenizer, so it takes those of `original`, the model that it was quantised from.
    """
    original_config = Settings(hugging_face_config(original.base), original.base.config.where)
    config = _with_gptq_settings(original_config, path.parent)
    location = Location(path.parent, str(path.resolve()))
    model_impl: ModelImpl = "transformers" if original.base.spec.modules else "native"
    base, _ = open_hugging_face(location, config, [path], group_size, model_impl)
    base.close()
    return Checkpoint(base, AdapterWeights(), original.folders)


def _with_gptq_settings(config: Settings, folder: Path) -> Settings:
    """Return `config` with the quantisation settings that AutoGPTQ keeps in a separate file, if there is one."""
    if not (file := folder / "quantize_config.json").is_file():
        return config
    return Settings({"quantization_config": read_json_object(file), **config.values}, config.where)


def _open_model(location: Location, config: Settings | None, model_impl: ModelImpl) -> Checkpoint:
    """Open a whole model in Hugging Face's or Meta's format.

    If the folder holds both, Hugging Face's is used, unless the `config` that the user gave is a params.json.
    """
    folder = location.folder
    wants_meta = config is not None and "dim" in config.values
    if weight_files(folder) and not (wants_meta and shard_files(folder)):
        if wants_meta:
            raise RotaError(
                f"{folder} is in Hugging Face's format, but its config file is a params.json. Leave that out."
            )
        config = _with_gptq_settings(config or Settings.read(folder / "config.json"), folder)
        base, head = open_hugging_face(location, config, model_impl=model_impl)
        if head and head.module == TRL_HEAD:
            return Checkpoint(base, AdapterWeights(), (folder,), policy_head=head.weights)
        return Checkpoint(base, AdapterWeights(head=head.weights if head else None), (folder,))
    if shard_files(folder):
        if model_impl == "transformers":
            raise RotaError(f"{folder} holds Meta shards, which only Rota's own decoder runs. Leave --model_impl out.")
        if config is None and not (folder / "params.json").is_file():
            raise RotaError(
                f"{folder} holds Meta shards but no params.json. Name one with the matching *_config_file flag."
            )
        base, adapter = open_meta(location, config or Settings.read(folder / "params.json"))
        # Meta's downloads of Llama 1 and 2 keep the tokenizer one folder up.
        above = [folder.parent] if (folder.parent / "tokenizer.model").is_file() else []
        return Checkpoint(base, adapter, (folder, *above))
    # The user may have named a run's folder instead of one of the checkpoints inside it.
    patterns = ("latest", "actor/latest", "epoch-*", "actor/epoch-*")
    inner = sorted(str(path) for pattern in patterns for path in folder.glob(pattern))
    raise RotaError(
        f"{location.name} holds no weights: no model.safetensors, consolidated.00.pth or {peft.CONFIG_FILE}."
        + (f" Did you mean one of {first_few(inner)}?" if inner else "")
    )


def _open_adapter(location: Location, config: Settings | None, locator: Locator, model_impl: ModelImpl) -> Checkpoint:
    """Open a PEFT adapter together with the base model that its adapter_config.json names."""
    adapter_config = Settings.read(location.folder / peft.CONFIG_FILE)
    manifest = Manifest.read(location.folder)
    cure = f"Set base_model_name_or_path in {adapter_config.where} to the model that it was trained on."
    base_name = adapter_config.values.get("base_model_name_or_path")
    if not base_name:
        raise RotaError(f"The adapter {location.name} does not name its base. {cure}")
    try:
        base_location = locator.locate(base_name, adapter_config.values.get("revision"))
    except RotaError as error:
        raise RotaError(f"The base of the adapter {location.name} was not found. {error} {cure}") from None
    if config is None and manifest:
        config = Settings(manifest.base_config, location.folder / "rota.json")
    model = _open_model(base_location, config, model_impl)
    if manifest and manifest.base_fingerprint != model.base.fingerprint():
        raise RotaError(f"{base_name} holds other weights than {location.name} was trained on. {cure}")

    adapter = peft.read_adapter(adapter_config, model.base)
    if model.adapter.loras and not manifest:
        raise RotaError(f"{base_name} has LoRA weights of its own, so it cannot also be the base of {location.name}.")
    # If the base's shards hold LoRA factors, an adapter that Rota wrote is those factors trained further, so it
    # replaces them. Only an adapter from elsewhere falls back on the base's head.
    if not adapter.head and not manifest:
        adapter = replace(adapter, head=model.adapter.head)
    return Checkpoint(model.base, adapter, (location.folder, *model.folders))
