"""What Ray's workers run for the tests. It imports little, so that they start quickly."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from rota import MakerCallback, TrainerCallback


def count_digits(prompts, responses, records):
    return [sum(map(str.isdigit, response)) / 4 for response in responses]


def failing(prompts, responses, records):
    return [1 / int(record["label"]) for record in records]


class Diary(TrainerCallback, MakerCallback):
    """Notes each call in <name>.calls, and its environment in <name>.json."""

    def __init__(self, folder, name):
        self.stem = Path(folder) / name

    def __getattribute__(self, hook):
        if not hook.startswith("on_"):
            return super().__getattribute__(hook)

        def note(*_):
            public = sys.modules["ray"].get_runtime_context().get_runtime_env_string()
            self.stem.with_suffix(".json").write_text(json.dumps({"env": dict(os.environ), "runtime_env": public}))
            with self.stem.with_suffix(".calls").open("a") as file:
                file.write(f"{hook.removeprefix('on_')} ")

        return note


def is_first(marker):
    """True for one caller only, in any process."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class KillsAMaker(MakerCallback):
    """Once, when it has made a batch with trained weights and not yet sent it."""

    def __init__(self, marker):
        self.marker = marker

    def on_make_experience_end(self, experience):
        if experience[0].version >= 1 and is_first(self.marker):
            os.kill(os.getpid(), signal.SIGKILL)


class KillsATrainer(TrainerCallback):
    """One of them, in the second episode, while the others wait for it in a collective."""

    def __init__(self, folder):
        self.folder = folder

    def on_episode_start(self, episode):
        (self.folder / f"pid-{os.getpid()}").touch()
        if episode == 1 and is_first(self.folder / "killed"):
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
