"""Stop strings, from the search in a response's tokens to whole runs."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import rota
from rota import RotaError
from rota.cli.main import main
from rota.data.prompts import Prompt, PromptFormat, Response
from rota.data.records import Record, read_records
from rota.data.stop_strings import StopFinder
from rota.data.tokenizer_loading import load_tokenizer
from rota.data.tokenizers import HuggingFaceTokenizer
from rota.data.transcripts import classifier_transcript
from rota.engine.model import Model
from rota.rollout.scoring import Scorer
from tests.support.checkpoints import EOS, hf_tokenizer, questions, save_sentencepiece, write_lines
from tests.support.runs import assert_identical_runs, assert_same_answers, rollouts


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "byte fallback"])
def tokenizer(request, tmp_path_factory):
    """A tokenizer that spells "é" and "答" in several tokens, and whose id 1 is a special token."""
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "sentencepiece":
        return load_tokenizer(save_sentencepiece(folder / "tokenizer.model", 320, byte_fallback=True))
    if request.param == "byte-level":
        core = tokenizers.ByteLevelBPETokenizer()
        core.train_from_iterator(["The answer is 12."] * 3, special_tokens=["<unk>", "<s>"], show_progress=False)
    else:
        pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"answer 12"]
        vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
        core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
        core.decoder = tokenizers.decoders.ByteFallback()
    core.save(str(folder / "tokenizer.json"))
    inner = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), bos_token="<s>")
    return HuggingFaceTokenizer(folder, inner)


def first_stop(stop, tokenizer, ids):
    finder = StopFinder(stop, tokenizer)
    return next((length for length in range(1, len(ids) + 1) if finder(ids[:length])), None)


@given(
    parts=st.lists(
        st.sampled_from([" answer", " is", "12", " ", "é", "答", "答答答答", 1, 30]), min_size=10, max_size=60
    ),
    stop=st.lists(
        st.sampled_from(["é答", "r is", " is12", "swer12", "答 ", "2é", "12 answer"]), min_size=1, max_size=2
    ),
)
def test_a_stop_string_is_found_where_decoding_the_whole_response_finds_it(tokenizer, parts, stop):
    """A number among the parts stands for that many special tokens."""
    ids = [id_ for part in parts for id_ in ([1] * part if isinstance(part, int) else tokenizer.encode_bare(part))]
    texts = {length: tokenizer.decode(ids[:length]) for length in range(1, len(ids) + 1)}
    expected = next((length for length, text in texts.items() if any(string in text for string in stop)), None)
    assert first_stop(stop, tokenizer, ids) == expected


def test_a_special_token_can_be_named_as_a_stop_string(tokenizer):
    ids = tokenizer.encode_bare("12")
    assert first_stop(["<s>"], tokenizer, [*ids, 1, *ids]) == len(ids) + 1


def test_a_step_decodes_only_the_end_of_a_long_response(tokenizer, monkeypatch):
    lengths = []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    assert first_stop(["</answer>"], tokenizer, tokenizer.encode_bare(" answer é 12 答" * 100)) is None
    assert max(lengths) < 50


def test_a_sample_is_the_free_sample_up_to_its_first_stop_string(actor_dir):
    def sample(**options):
        with rota.Session(device="cpu") as session:
            return session.load(actor_dir).sample(["The answer is 1"], n=32, max_new_tokens=24, **options)

    stop = ["ns", "s 1", "1 "]  # all but the last are in the prompt, and "ns" lies inside tokens
    theirs = hf_tokenizer()
    endings = set()
    for free, stopped in zip(sample(), sample(stop=stop), strict=True):
        texts = [theirs.decode(free.response_ids[:length], skip_special_tokens=True) for length in range(25)]
        length = next((length for length, text in enumerate(texts) if any(s in text for s in stop)), None)
        assert stopped.response_ids == free.response_ids[:length]
        assert stopped.logprobs.tolist() == pytest.approx(free.logprobs[:length].tolist(), abs=1e-5)
        if length is None:
            assert (stopped.text, stopped.finished) == (free.text, free.finished)
            endings.add("none")
        else:
            assert stopped.finished
            assert stopped.text == next(free.text[:end] for end in range(999) if free.text[:end].endswith(tuple(stop)))
            endings.add("with a token" if stopped.text == texts[length] else "inside a token")
    assert endings == {"none", "with a token", "inside a token"}


def test_min_p_of_1_samples_the_greedy_response(actor_dir, train):
    with rota.Session(device="cpu") as session:
        policy = session.load(actor_dir)
        prompt = [questions(1)[0]["instruction"]]
        (greedy,) = policy.sample(prompt, temperature=0, max_new_tokens=12)
        assert policy.sample(prompt, min_p=1, max_new_tokens=12)[0].tokens == greedy.tokens
        with pytest.raises(RotaError, match=r"^stop should be a text that is not empty"):
            policy.sample(prompt, stop=["a", ""])
    assert rollouts(train(min_p=1).log_dir)[0]["response_ids"] == greedy.response_ids


def test_a_run_resumes_from_saved_samples_with_the_same_texts(train, tmp_path, monkeypatch):
    records = [{**record, "stop": "ns"} if index % 2 else record for index, record in enumerate(questions(8))]
    flags = {"train_file": records, "stop": ["+", "?"], "min_p": 0.01, "samples_per_prompt": 4}
    expected = train(**flags).log_dir
    rows = rollouts(expected)
    with_own = [row["output"] for index, row in enumerate(rows) if index // 4 % 2]
    others = [row["output"] for index, row in enumerate(rows) if not index // 4 % 2]
    assert any(text.endswith("ns") for text in with_own)
    assert any(text.endswith(("+", "?")) for text in with_own)
    assert not any("ns" in text[:-1] for text in with_own)
    assert any("ns" in text[:-1] for text in others)

    flags["log_dir"] = tmp_path / "resumed"
    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "score", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(**flags)
    with pytest.raises(RotaError, match=r"--stop was \['\+', '\?'\] and is now \['\+'\]"):
        train(**flags | {"stop": "+"})
    with pytest.raises(RotaError, match="--train_file has other content"):
        train(**flags | {"train_file": questions(8)})
    monkeypatch.setattr(Model, "generate", lambda *_: pytest.fail("The samples were not kept."))
    assert_identical_runs(train(**flags).log_dir, expected)


def test_a_checkpoint_is_evaluated_with_its_stop_strings_unless_others_are_given(train, tmp_path, capsys):
    held_out = write_lines(tmp_path / "test.jsonl", questions(8, 20))
    result = train(label_file=held_out, task="gsm8k", stop=["s", "1"])

    def evaluate(folder, *words):
        flags = [f"--ckpt_dir={result.actor_dir}", "--task=gsm8k", f"--label_file={held_out}", f"--log_dir={folder}"]
        assert main(["evaluate", *flags, *words]) == 0
        return json.loads(next(folder.glob("results-*")).read_text())

    answers = evaluate(tmp_path / "a")
    assert_same_answers(next((tmp_path / "a").glob("results-*")), result)
    assert any(answer["finished"] and answer["output"].endswith(("s", "1")) for answer in answers)
    capsys.readouterr()
    assert evaluate(tmp_path / "b", "--stop", "s,1", "--stop=\\n") != answers
    said = capsys.readouterr()
    assert r"stops at '</s>' (2), '\\n', 's,1'" in said.out
    assert r"In bash, write $'\n'" in said.err


def test_a_reward_model_reads_a_response_through_its_stop_string(actor_dir):
    tokenizer = load_tokenizer(actor_dir)
    prompt = Prompt(0, Record("What is", None, {}, ""), tokenizer.encode("What is"), 9, stop=("ans",))
    trajectory = rota.Trajectory.from_response(prompt.ids, tokenizer.encode_bare("The answer"), text="The ans")
    transcript = classifier_transcript(PromptFormat(tokenizer), tokenizer, None, Response(prompt, trajectory))
    assert transcript.tokens == [*hf_tokenizer()("What is The ans").input_ids, EOS]


@pytest.mark.parametrize(
    ("value", "stop"),
    [("\n", ("\n",)), ("a,b", ("a,b",)), (["b", "a"], ("a", "b")), ('["a", "\\n"]', ("\n", "a")), ("", ()), (None, ())],
)
def test_a_records_own_stop_strings(value, stop, messages):
    assert read_records([{"prompt": "Q", "Stop": value}], "train_file")[0].stop == stop
    assert messages == []


def test_a_field_named_stop_that_holds_no_text_is_only_data(messages):
    (record,) = read_records([{"prompt": "Count.", "start": 1, "stop": 5}], "train_file")
    assert record.stop == ()
    assert "does not end a response: train_file, record 1" in messages[0]
