import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
TEXT = "Cats purr and nap.\n\nUse finally to clean up\nafter an exception.\n\nRain is wet.\n"


def run(name, *arguments, **environment):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture(scope="module")
def embed():
    return runpy.run_path(EXAMPLES / "embed.py")


def test_embed_finds_the_paragraph(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    done = run("embed.py", tmp_path / "text")
    assert done.returncode == 0, done.stderr
    if "random weights" in done.stdout:
        pytest.skip("the model hub cannot be reached")
    assert re.search(r"Nearest to: .*\n +[\d.]+ +Use finally", done.stdout)


def test_embed_without_the_hub(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    done = run(
        "embed.py",
        tmp_path / "text",
        HF_HUB_OFFLINE="1",
        HF_HOME=str(tmp_path),
        HF_HUB_CACHE=str(tmp_path),
    )
    assert done.returncode == 0, done.stderr
    assert "random weights" in done.stdout
    assert re.search(r"torch_jagged +[\d.]+.*\n.*float32.*\n.*int8", done.stdout)


def test_embed_ends_quietly_when_its_reader_leaves(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    command = [sys.executable, EXAMPLES / "embed.py", tmp_path / "text"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert process.returncode == 0


def test_generate_continues_each_prompt(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["generate.py", "One, two, three,", "A", "--tokens", "3"])
    try:
        runpy.run_path(EXAMPLES / "generate.py", run_name="__main__")
    except OSError as error:
        pytest.skip(f"cannot get the model: {error}")
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("'One, two, three, four")
    assert second.startswith("'A ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"caf\xe9", "not UTF-8"),
        ("ab".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_embed_refuses_bad_files(embed, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=f"^[^\n]*{message}[^\n]*$"):
        embed["read_text"](tmp_path / "text")


def test_embed_ignores_line_endings_and_a_byte_order_mark(embed, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    paragraphs = embed["split_paragraphs"](embed["read_text"](tmp_path / "text"), 0)
    assert paragraphs == [
        "Cats purr and nap.",
        "Use finally to clean up after an exception.",
        "Rain is wet.",
    ]


@pytest.mark.parametrize("name", ["language_model.py", "recommender.py"])
def test_training_follows_the_padded_loss(name):
    done = run(name, "--steps", "5")
    assert done.returncode == 0, done.stderr
    first, last = (
        [float(n) for n in row]
        for row in re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", done.stdout, re.M)
    )
    assert last[1] < first[1]
    assert last[1] == pytest.approx(last[0], abs=2e-3)


@pytest.mark.parametrize("name", ["tensor_lists.py", "images.py", "documents.py", "private.py"])
def test_the_loss_falls(name):
    done = run(name)
    assert done.returncode == 0, done.stderr
    first, *_, last = (float(line.split()[-1]) for line in done.stdout.splitlines())
    assert last < first / 10


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    assert "assert" in "".join(blocks)
    exec("\n".join(blocks), {})
