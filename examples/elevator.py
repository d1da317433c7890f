"""An environment of twelve turns, in which a reward comes several turns after the choices that earn it.

`rota train --config config/agent.toml` trains on it.
"""

import random
from typing import Any

TURNS = 12
TRIPS_TO_WIN = 4  # no trip is longer than three floors, so a perfect player always wins
MOVES = {"up": 1, "down": -1}
# The example shows the model which two words it may say.
INSTRUCTIONS = "Go to floor 5.\n7 down\n6 down\n3 up\n4 up\n\nGo to floor {goal}.\n{floor}"


class Elevator:
    """Say "up" or "down" to reach a floor. Each arrival earns 1, and the next trip starts from another floor."""

    def reset(self, record: dict[str, Any], seed: int) -> str:
        self.rng = random.Random(record.get("seed", seed))
        self.goal = self.rng.randint(3, 6)
        self.turns = 0
        self.trips = 0
        self.start_a_trip()
        return INSTRUCTIONS.format(goal=self.goal, floor=self.floor)

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, bool]]:
        self.turns += 1
        self.floor = min(max(self.floor + MOVES.get(text.strip(), 0), 0), 9)
        has_arrived = self.floor == self.goal
        if has_arrived:
            self.trips += 1
            self.start_a_trip()
        info = {"success": self.trips >= TRIPS_TO_WIN}
        return f"\n{self.floor}", float(has_arrived), self.turns == TURNS, False, info

    def start_a_trip(self) -> None:
        self.floor = self.goal + self.rng.choice([-3, -2, -1, 1, 2, 3])
