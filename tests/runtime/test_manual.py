"""The code in the manual's pages on the API, and the example, do what they say."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from tests.data import data_path

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize(
    "page", ["api", "faults", "inspecting", "memory", "memory-preferences", "scheduling"]
)
def test_the_code_on_a_page_runs(page, backend):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert "assert" in source

    async def main():
        outcome = eval(compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
        if inspect.isawaitable(outcome):
            await outcome

    anyio.run(main, backend=backend)


def test_the_example_classifies_a_picture():
    files = ["mobilenet_v2_uint8.tflite", "inputs/cat.png", "inputs/imagenet_labels.txt"]
    command = [sys.executable, "-m", "examples.classify", *(data_path("models", each) for each in files)]
    assert "Egyptian cat" in subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[0]
