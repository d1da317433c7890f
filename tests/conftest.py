import logging
import os

import huggingface_hub.constants
import hypothesis
import pytest
import torch
import transformers

import rota
from tests.support import checkpoints
from tests.support.hooks import count_digits
from tests.support.launch import ONEDNN_CACHES

os.environ.update(ONEDNN_CACHES)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The slow files first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("ray_backend", "end_to_end", "parallel"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Keep the verdicts on tiny models out of the user's cache. Downloaded models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def actor_dir(tmp_path_factory):
    """Shared between tests: do not change it."""
    return checkpoints.save(tmp_path_factory.mktemp("actor"), checkpoints.llama(), checkpoints.hf_tokenizer())


@pytest.fixture(scope="session")
def reward_dir(tmp_path_factory):
    """A classifier that is smaller than the actor. Shared between tests: do not change it."""
    model = checkpoints.llama(seed=2, classifier=True, hidden_size=16, num_attention_heads=2)
    tokenizer = checkpoints.hf_tokenizer(checkpoints.CHAT_TEMPLATE)
    return checkpoints.save(tmp_path_factory.mktemp("reward"), model, tokenizer)


@pytest.fixture
def messages():
    """The text of each message that Rota logs during the test."""
    texts, handler = [], logging.Handler()
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("rota").addHandler(handler)
    yield texts
    logging.getLogger("rota").removeHandler(handler)


@pytest.fixture
def train(tmp_path, actor_dir):
    """`rota.train` for one short round, unless flags say otherwise. Each call gets a folder of its own."""
    calls = iter(range(100))

    def run(**flags):
        defaults = {
            "actor_ckpt_dir": actor_dir,
            "train_file": checkpoints.questions(8),
            "log_dir": tmp_path / f"run-{next(calls)}",
            "reward_fn": None if "reward_model_ckpt_dir" in flags else count_digits,
            "max_new_tokens": 12,
            "lr": 1e-3,
            "device": "cpu",
        }
        return rota.train(**defaults | flags)

    return run


@pytest.fixture
def warned():
    """The text of each warning that Rota logs during the test."""
    texts, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("rota").addHandler(handler)
    yield texts
    logging.getLogger("rota").removeHandler(handler)
