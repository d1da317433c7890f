"""Small environments and tools, and a chat template that writes tool calls."""

import random

from tests.support.chat import template

TOOL_TEMPLATE = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}" + template(
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
)


class Counter:
    """Three turns, each of which earns a tenth of its text's length. Its observations depend on the seed."""

    turns = 3

    def reset(self, record, seed):
        self.rng = random.Random(seed)
        self.taken = 0
        return f"What is {self.rng.randrange(12)}?"

    def step(self, text):
        self.taken += 1
        return f" The answer is {self.rng.randrange(12)}.", len(text) / 10, self.taken == self.turns


class Endless(Counter):
    turns = None


def scripted(*steps, opening="Go"):
    """Return an environment that gives these results of `step`. It raises an exception, and calls a function."""

    class Scripted:
        def reset(self, record, seed):
            self.steps = iter(steps)
            return opening

        def step(self, text):
            step = next(self.steps)
            if isinstance(step, BaseException):
                raise step
            return step() if callable(step) else step

    return Scripted


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a + b


def tool_conversation(a=2, b=3):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}}
    return [
        {"role": "user", "content": f"{a}+{b}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": str(a + b)},
        {"role": "assistant", "content": f"It is {a + b}"},
    ]
