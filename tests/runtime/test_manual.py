"""The code in the manual's pages on the API does what it says."""

import ast
import inspect
import re
from pathlib import Path

import anyio
import pytest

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
