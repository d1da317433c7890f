import io
import os
import pty
import select
import subprocess
import sys

import peft
import pytest
import tokenizers
import torch
import transformers

from rota.cli.main import main
from rota.generation.engine import Engine
from rota.log import logger
from tests.support import checkpoints
from tests.support.checkpoints import CHAT_TEMPLATE, EOS
from tests.support.launch import child_environment

QUESTIONS = "What is 1 + 2?", "What is 3 + 4?"


@pytest.fixture(scope="module")
def chat_dir(tmp_path_factory):
    return checkpoints.save(tmp_path_factory.mktemp("m"), checkpoints.llama(), checkpoints.hf_tokenizer(CHAT_TEMPLATE))


@pytest.fixture
def chat(monkeypatch, capsys):
    """Pipe some lines, or some bytes, into `rota chat`, and return what it prints."""

    def run(model, lines, *flags, status=0):
        data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        capsys.readouterr()
        assert main(["chat", f"--ckpt_dir={model}", *flags]) == status
        return capsys.readouterr()

    return run


def replies_of_transformers(model, messages, max_new_tokens, opening=()):
    tokenizer = checkpoints.hf_tokenizer(CHAT_TEMPLATE)
    turns = list(opening)
    for message in messages:
        turns.append({"role": "user", "content": message})
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=EOS)
        reply = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        turns.append({"role": "assistant", "content": reply})
        yield reply


def test_an_adapter_and_its_base_answer_as_in_peft_with_the_runs_settings(chat, train, chat_dir):
    prompting = {"system_prompt": "The answer", "prompt_template": "{instruction} 1", "max_new_tokens": 7}
    adapter = train(actor_ckpt_dir=chat_dir, lr=0.1, first_round_lr_scale=1, **prompting).actor_dir
    asked = [f"{question} 1" for question in QUESTIONS], 7, [{"role": "system", "content": "The answer"}]
    trained = list(replies_of_transformers(peft.PeftModel.from_pretrained(checkpoints.llama(), adapter), *asked))
    untrained = list(replies_of_transformers(checkpoints.llama(), *asked))
    assert trained != untrained
    assert chat(adapter, QUESTIONS).out.splitlines() == trained
    side_by_side = [f"[{adapter}] {a}\n[{chat_dir}] {b}\n" for a, b in zip(trained, untrained, strict=True)]
    for base in chat_dir, "base":
        printed = chat(adapter, QUESTIONS, f"--compare={base}")
        assert printed.out == "".join(side_by_side)
        for name in adapter, chat_dir:
            assert f"The reply of {name} was cut off after 7 tokens." in printed.err


def test_reset_forgets_the_conversation_and_exit_ends_it(chat, chat_dir):
    lines = [QUESTIONS[0], "", QUESTIONS[0], "/reset", QUESTIONS[0], "/exit", QUESTIONS[0]]
    first, second, third = chat(chat_dir, lines, "--max_new_tokens=6").out.splitlines()
    assert first == third != second


def test_without_a_chat_template_each_line_stands_alone(chat, actor_dir):
    printed = chat(actor_dir, [QUESTIONS[0]] * 2, "--max_new_tokens=6")
    first, second = printed.out.splitlines()
    assert first == second != ""
    assert "cut off after 6 tokens" in printed.err


def test_a_message_fills_the_one_column_that_a_template_names(chat, chat_dir):
    def run(template, **options):
        return chat(chat_dir, QUESTIONS, "--max_new_tokens=6", f"--prompt_template={template}", **options)

    assert run("The {question} is").out == run("The {instruction} is").out != run("{instruction}").out
    assert "{article} in the prompt template stays as it is" in run("{article} {instruction}").err
    assert "names several columns" in run("{article} {question}", status=2).err


def test_only_replies_go_to_standard_output(chat, chat_dir, monkeypatch):
    expected = chat(chat_dir, QUESTIONS, "--max_new_tokens=6").out
    generate = Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda *a, **k: logger.info("Checking a kernel") or generate(*a, **k))
    printed = chat(chat_dir, QUESTIONS, "--max_new_tokens=6")
    assert printed.out == expected
    assert "Checking a kernel" in printed.err


def test_each_token_is_printed_before_the_next_is_chosen(chat, chat_dir, monkeypatch, capsys):
    pieces = []
    extend = Engine._extend
    monkeypatch.setattr(Engine, "_extend", lambda *a: extend(*a) or pieces.append(capsys.readouterr().out))
    chat(chat_dir, QUESTIONS[:1], "--max_new_tokens=6")
    assert "".join(pieces) == next(replies_of_transformers(checkpoints.llama(), QUESTIONS, 6))
    assert sum(map(bool, pieces)) >= 5


def test_a_character_of_several_tokens_is_printed_whole(chat, tmp_path, monkeypatch):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    folder = checkpoints.save(tmp_path, checkpoints.llama(vocab_size=256), tokenizer)
    script = iter(tokenizer.encode("é→😀 stop here"))
    monkeypatch.setattr(Engine, "_choose", lambda *_: torch.tensor([[next(script), 0, 0, 0, 0]]))
    assert chat(folder, ["a"], "--stop=top").out == "é→😀 stop\n"


def test_sampling_differs_between_turns_and_repeats_with_its_seed(chat, actor_dir):
    flags = "--temperature=1", "--max_new_tokens=8"
    replies = chat(actor_dir, [QUESTIONS[0]] * 2, *flags).out
    assert len(set(replies.splitlines())) == 2
    assert chat(actor_dir, [QUESTIONS[0]] * 2, *flags).out == replies
    assert chat(actor_dir, [QUESTIONS[0]] * 2, *flags, "--seed=1").out != replies


def test_the_oldest_turns_are_dropped_when_the_conversation_is_too_long(chat, chat_dir):
    printed = chat(chat_dir, QUESTIONS, "--max_new_tokens=6", "--max_seq_len=22")
    assert printed.out.splitlines()[1] == next(replies_of_transformers(checkpoints.llama(), QUESTIONS[1:], 6))
    assert "The oldest 2 turns are dropped" in printed.err


def test_a_file_from_windows_gives_the_same_replies(chat, chat_dir):
    saved = "\r\n".join([*QUESTIONS, ""]).encode("utf-8-sig")
    assert chat(chat_dir, saved, "--max_new_tokens=6").out == chat(chat_dir, QUESTIONS, "--max_new_tokens=6").out


@pytest.mark.parametrize(
    ("data", "message"),
    [("é".encode("cp1252"), "not valid UTF-8"), ("a".encode("utf-16-le"), "UTF-16"), (b"1 + " * 600, "no room")],
)
def test_bad_input_from_a_pipe_is_an_error(chat, chat_dir, data, message):
    assert message in chat(chat_dir, data, status=2).err


def test_in_a_terminal_it_prompts_and_survives_a_message_that_is_too_long(chat_dir):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "rota", "chat", f"--ckpt_dir={chat_dir}", "--max_new_tokens=6", "--max_seq_len=30"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)

    def until_the_prompt():
        text = b""
        while not text.endswith(b"> "):
            assert select.select([ours], [], [], 120)[0], text
            text += os.read(ours, 4096)
        return text.decode()

    with subprocess.Popen(command, env=child_environment({"TERM": "dumb"}), **streams) as child:
        try:
            assert "/reset starts a new conversation" in until_the_prompt()
            os.write(ours, b"1 + " * 16 + b"\n")
            assert "no room for a reply" in until_the_prompt()
            os.write(ours, f"{QUESTIONS[0]}\n".encode())
            assert next(replies_of_transformers(checkpoints.llama(), QUESTIONS, 6)) in until_the_prompt()
            os.write(ours, b"\x04")
            assert child.wait(60) == 0
        finally:
            child.kill()
            os.close(ours)
            os.close(theirs)
