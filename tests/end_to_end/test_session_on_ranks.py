"""A user's own loop on two ranks."""

import pytest

from tests.support.launch import succeed
from tests.support.runs import assert_same_training

LOOP = """
import os, sys
import rota
from tests.support.environments import Counter

model, out, tensor_parallel_size = sys.argv[1:]
rank = int(os.environ.get("RANK", 0))

def fails_on_one_trajectory(batch):
    assert 0 not in batch.sequence
    return batch.logprobs

class Noisy(Counter):
    # Only the first rank of a tensor-parallel group may be listened to.
    def reset(self, record, seed):
        assert not record.get("fails")
        return super().reset(record, seed)

    def step(self, text):
        observation, reward, done = super().step(text)
        return observation + " is" * (rank if tensor_parallel_size == "2" else 0), reward, done

def report(call):
    try:
        call()
    except rota.RotaError as error:
        os.write(1, f"Rank {rank}: {error}\\n".encode())

with rota.Session(device="cpu", tensor_parallel_size=int(tensor_parallel_size)) as session:
    policy = session.load(model)
    policy.save(f"{out}/start")
    trajectories = policy.sample(["What is 1 + 2?", "What is 3?"], n=3, max_new_tokens=8)
    report(lambda: policy.sample([f"What is {rank}?"], temperature=0))
    report(lambda: policy.update(trajectories, fails_on_one_trajectory, lr=1e-2))
    policy.update(trajectories, rota.losses.ppo_clip, lr=1e-2, advantages=[1, -1, 2, 0, -2, 1])
    policy.update(trajectories[:1], rota.losses.sft, lr=1e-2)  # one replica has nothing to do
    report(lambda: policy.sample([{}, {"fails": True}], env=Noisy, max_new_tokens=3))
    episodes = policy.sample([{}] * 3, env=Noisy, max_new_tokens=3)
    policy.update(episodes, rota.losses.ppo_clip, lr=1e-2, advantages=[t.action_rewards for t in episodes])
    policy.save(f"{out}/trained")
"""


@pytest.mark.parametrize("tensor_parallel_size", [1, 2])
def test_every_rank_hears_of_a_mistake_and_then_trains_as_one_rank_does(actor_dir, tmp_path, tensor_parallel_size):
    script = tmp_path / "loop.py"
    script.write_text(LOOP)
    succeed(script, actor_dir, tmp_path / "one", 1)
    printed = succeed(script, actor_dir, tmp_path / "two", tensor_parallel_size, ranks=2, fork=True).stdout
    for rank in 0, 1:
        assert f"Rank {rank}: The ranks were given different prompts." in printed
        assert f"Rank {rank}: The loss fails_on_one_trajectory raised AssertionError" in printed
        assert f"Rank {rank}: At the start of prompts[1]" in printed
    assert_same_training(tmp_path / "two/trained", tmp_path / "one/trained", tmp_path / "one/start")
