"""Reading the blocks of code in the manual, and doing what they say."""

import contextlib
import io
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

from rota.cli.main import main

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"# ([\w.-]+\.(?:py|toml))\n")


def blocks(text):
    """Return the language and the code of each fenced block."""
    return _BLOCK.findall(text)


def without_blocks(text):
    return _BLOCK.sub("", text)


def follow(text):
    """Do what a reader would, in the working folder: save each block that names a file, and run each command."""
    for language, code in blocks(text):
        if named := _FILE_NAME.match(code):
            Path(named[1]).write_text(code)
        elif language == "bash":
            for line in code.replace("\\\n", "").splitlines():
                run_command(shlex.split(line, comments=True))


def run_command(words):
    """Run one command in this process, which is much faster than starting Python and importing torch for each."""
    match words:
        case ["echo", message, "|", *command]:
            with mock.patch.object(sys, "stdin", io.StringIO(f"{message}\n")):
                run_command(command)
        case ["rota", *arguments]:
            assert main(arguments) == 0, shlex.join(words)
        case ["python", script]:
            with _importing_from_here():
                runpy.run_path(script, run_name="__main__")
        case _:
            assert words[:2] == ["pip", "install"], f"The tests cannot run {shlex.join(words)}."


@contextlib.contextmanager
def _importing_from_here():
    try:
        with mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
            yield
    finally:
        for file in Path.cwd().glob("*.py"):
            sys.modules.pop(file.stem, None)
