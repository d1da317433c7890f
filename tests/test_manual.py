"""The code of the README and the tutorials, on a tiny model, and the links of the whole manual."""

import re
from pathlib import Path

import peft
import pytest
import transformers

from tests.support import checkpoints, pages
from tests.support.chat import byte_tokenizer
from tests.support.environments import TOOL_TEMPLATE
from tests.support.launch import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
HUB_MODEL = re.compile(r"HuggingFaceTB/[\w-]+|ibm-granite/[\w.-]+\w")
# The folders of the adapters that each tutorial trains.
ADAPTERS = {
    "own-reward": ["runs/sentences/actor/latest"],
    "agent": ["runs/lift/actor/latest", "runs/tool/actor/latest"],
    "preferences": ["runs/dpo/epoch-1", "runs/reward/epoch-1", "runs/ppo/actor/latest", "runs/sft/epoch-1"],
    "own-loop": ["runs/my-loop", "runs/my-loss"],
    "from-trl": ["runs/sums/actor/latest"],
}


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    model = checkpoints.llama(vocab_size=264, max_position_embeddings=2048)
    return checkpoints.save(tmp_path_factory.mktemp("model"), model, byte_tokenizer(TOOL_TEMPLATE))


@pytest.fixture
def follow(tiny_model, tmp_path, monkeypatch):
    """Follow a text in an empty folder, with the tiny model in place of each one from the hub."""
    monkeypatch.chdir(tmp_path)
    return lambda text: pages.follow(HUB_MODEL.sub(str(tiny_model), text))


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tutorials/*.md")), ids=lambda page: page.stem)
def test_a_tutorial_runs_and_leaves_the_files_that_it_names(follow, page):
    text = page.read_text().replace("max_seq_len = 64 ", "max_seq_len = 96 ")  # each byte is one of this model's tokens
    follow(text)
    for folder in ADAPTERS[page.stem]:
        assert peft.PeftConfig.from_pretrained(folder).r == 16
    assert [path for path in re.findall(r"`(runs/[\w./-]+)`", text) if not Path(path).exists()] == []
    if page.stem == "own-reward":
        assert transformers.AutoModelForCausalLM.from_pretrained("sentence-model").config.vocab_size == 264


def test_the_readmes_script_trains(follow):
    ((_, script),) = [block for block in pages.blocks((ROOT / "README.md").read_text()) if block[0] == "python"]
    follow(f"```python\n{script}```\n```bash\npython brief.py\n```")
    assert len(checkpoints.read_lines(Path("runs/brief/metrics.jsonl"))) == 8
    assert peft.PeftConfig.from_pretrained("runs/brief/actor/latest").r == 16


def anchors(page):
    """Return the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", pages.without_blocks(page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yield the file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", pages.without_blocks(page.read_text())):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    broken = [
        (file, anchor) for file, anchor in links(page) if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {file for file, _ in links(readme)} == {readme}
