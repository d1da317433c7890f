import peft
import pytest
from safetensors.torch import load_file, save_file

from rota import RotaError
from rota.weights.checkpoint import open_checkpoint
from rota.weights.peft import write_adapter
from tests.support.checkpoints import edit_json, llama, save, with_lora
from tests.support.models import assert_close, load, our_logits, our_values, their_logits, their_values

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": None},
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": r".*\.1\.mlp\..*_proj"},
        {"layers_to_transform": [0], "exclude_modules": ["k_proj"]},
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 32}},
        {"target_modules": ["o_proj", "lm_head"]},
    ],
)
def test_an_adapter_means_the_same_to_rota_and_to_peft_in_both_directions(tmp_path, actor_dir, settings):
    theirs = with_lora(llama(), actor_dir, **settings)
    expected = their_logits(theirs)
    assert (expected - their_logits(llama())).abs().max() > 0.05
    assert_close(our_logits(load(save(tmp_path / "theirs", theirs))), expected)

    checkpoint = open_checkpoint(str(tmp_path / "theirs"))
    write_adapter(tmp_path, checkpoint.adapter, checkpoint.base)
    assert_close(their_logits(peft.PeftModel.from_pretrained(llama(), tmp_path)), expected)


def test_a_classifier_adapter_brings_its_head_to_a_language_model(tmp_path):
    classifier, language_model = llama(classifier=True), llama(seed=3)
    language_model.model = classifier.model
    theirs = with_lora(classifier, save(tmp_path / "base", language_model))
    assert_close(our_values(load(save(tmp_path / "adapter", theirs))), their_values(theirs))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"modules_to_save": ["norm"]}, "more than LoRA.*norm.weight"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "more than LoRA.*lora_embedding"),
    ],
)
def test_other_kinds_of_adapter_are_refused(tmp_path, actor_dir, settings, message):
    with pytest.raises(RotaError, match=message):
        open_checkpoint(str(save(tmp_path, with_lora(llama(), actor_dir, **settings))))


def test_an_adapter_that_lacks_a_layer_is_refused(tmp_path, actor_dir):
    file = save(tmp_path, with_lora(llama(), actor_dir)) / "adapter_model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if ".1." not in key}, file)
    with pytest.raises(RotaError, match=r"adapter lacks model\.layers\.1"):
        open_checkpoint(str(tmp_path))


def test_a_base_that_has_moved_is_explained(tmp_path, actor_dir):
    edit_json(save(tmp_path, with_lora(llama(), actor_dir)) / "adapter_config.json", base_model_name_or_path="/gone/x")
    with pytest.raises(RotaError, match=r"no folder /gone/x.*Set base_model_name_or_path"):
        open_checkpoint(str(tmp_path))
