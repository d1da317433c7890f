"""Whether a server that has loaded an export of the demo's adapter gives the same replies as `rota chat`.

    python scripts/experiments/serving.py runs/demo/actor/epoch-2 http://127.0.0.1:8080/v1 [--model NAME]

The demo's held-out questions are asked in conversations of two turns, with greedy decoding.
"""

import subprocess
import sys

import fire
import openai

from rota.data.arithmetic import arithmetic_questions

MAX_NEW_TOKENS = 20
QUESTIONS = 60


def replies_of_rota(checkpoint: str, conversations: list[list[str]]) -> list[str]:
    """Return the reply to each message. It must fit on one line, as those of the demo's adapter do."""
    lines = [line for messages in conversations for line in (*messages, "/reset")]
    command = [sys.executable, "-m", "rota", "chat", f"--ckpt_dir={checkpoint}", f"--max_new_tokens={MAX_NEW_TOKENS}"]
    finished = subprocess.run(command, input="\n".join(lines), stdout=subprocess.PIPE, text=True, check=True)
    return finished.stdout.splitlines()


def replies_of_server(url: str, model: str, conversations: list[list[str]]) -> list[str]:
    client = openai.OpenAI(base_url=url, api_key="none")
    replies = []
    for messages in conversations:
        turns = []
        for message in messages:
            turns.append({"role": "user", "content": message})
            answer = client.chat.completions.create(
                model=model, messages=turns, temperature=0, max_tokens=MAX_NEW_TOKENS
            )
            replies.append(answer.choices[0].message.content)
            turns.append({"role": "assistant", "content": replies[-1]})
    return replies


def main(checkpoint: str, url: str, model: str = "model") -> None:
    held_out, _ = arithmetic_questions(QUESTIONS, 0)
    questions = [record["instruction"] for record in held_out]
    conversations = [questions[at : at + 2] for at in range(0, QUESTIONS, 2)]
    ours = replies_of_rota(checkpoint, conversations)
    theirs = replies_of_server(url, model, conversations)
    different = [row for row in zip(questions, ours, theirs, strict=True) if row[1] != row[2]]
    for question, in_rota, on_server in different:
        print(f"{question} Rota replies {in_rota!r}, and the server {on_server!r}.")
    print(f"{QUESTIONS - len(different)} of {QUESTIONS} replies are the same.")


if __name__ == "__main__":
    fire.Fire(main)
