"""Runs each page's Python blocks in order, as one program."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Its blocks are fragments of tests.
FOR_CONTRIBUTORS = {"testing.md"}
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.name not in FOR_CONTRIBUTORS and BLOCK.search(page.read_text())
]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, id=p.name, marks=[pytest.mark.slow] * ("torch.compile(" in p.read_text()))
        for p in PAGES
    ],
)
def test_the_code_runs(page):
    text, names = page.read_text(), {"__name__": page.stem}
    for block in BLOCK.finditer(text):
        for framework in ("torch", "jax"):
            if framework in block[1]:
                pytest.importorskip(framework)
        # Blank lines make a traceback point at the page's own line.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec"), names)
