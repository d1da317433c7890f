from statistics import fmean, pstdev

import pytest

from tests.support.checkpoints import llama, questions
from tests.support.launch import succeed
from tests.support.meta_format import save_meta
from tests.support.runs import rollouts

SHORT_RUN = {"train_file": questions(32), "epochs": 12, "max_batch_size": 16, "lr": 3e-3, "max_new_tokens": 8}
MEMORY_PER_ROUND = """
import sys, rota
from tests.support.checkpoints import questions
flags = dict(task="gsm8k", train_file=questions(16), epochs=20, max_new_tokens=24, max_batch_size=16, device="cpu")
metrics = rota.train(actor_ckpt_dir=sys.argv[1], log_dir=sys.argv[2], **flags).metrics
print(metrics[1]["peak_memory_mb"], metrics[19]["peak_memory_mb"])
"""


@pytest.mark.parametrize("seed", [0, 1])
def test_ppo_raises_a_reward_models_score(train, tmp_path, seed):
    verifier = llama(seed=2, classifier=True, hidden_size=16)
    for layer in verifier.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()  # or the prompt, which the actor cannot change, decides the score
    result = train(reward_model_ckpt_dir=save_meta(tmp_path / "reward", verifier), seed=seed, **SHORT_RUN)
    spread = pstdev(row["reward"] for row in rollouts(result.log_dir))
    rewards = [line["reward_mean"] for line in result.metrics]
    # Chance would move these means by about a fifth of the spread.
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + spread


def test_the_kl_penalty_holds_the_actor_back(train):
    free, held = (train(kl_coef=kl_coef, **SHORT_RUN).metrics[-1] for kl_coef in (0, 2))
    assert free["reward_mean"] > held["reward_mean"]
    assert free["kl"] > 3 * held["kl"]


def test_the_critic_learns_what_a_prompt_is_worth(train):
    def label_as_reward(prompts, responses, records):
        return [float(int(record["label"]) > 5) for record in records]

    flags = SHORT_RUN | {"lr": 0, "critic_lr": 3e-3, "epochs": 20, "max_new_tokens": 2, "max_batch_size": 8}
    assert train(reward_fn=label_as_reward, **flags).metrics[-1]["explained_variance"] > 0.8


def test_round_20_needs_no_more_memory_than_round_2(tmp_path, actor_dir):
    early, late = map(float, succeed("-c", MEMORY_PER_ROUND, actor_dir, tmp_path).stdout.split()[-2:])
    assert late < 1.03 * early
