"""Every Python block of the README and the docs runs, and every link between them leads somewhere."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nnjit

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^(?P<indent> *)```python(?P<info>.*)\n(?P<code>(?s:.*?))^ *```", re.MULTILINE)


def program(page):
    """The blocks that can run, each on its own lines of the page, so that a traceback points at them."""
    text, lines = page.read_text(encoding="utf-8"), []
    for block in BLOCK.finditer(text):
        code = [line.removeprefix(block["indent"]) for line in block["code"].splitlines()]
        if 'title="needs ' not in block["info"]:
            lines += [""] * (text.count("\n", 0, block.start("code")) - len(lines)) + code
    return "\n".join(lines)


def page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=page_name)
def test_python_blocks_run(page, tmp_path, onnx_classifier, tflite_classifier):
    for model in (onnx_classifier, tflite_classifier):
        shutil.copy(model, tmp_path)
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(program(page), encoding="utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#([^)]+)\)", prose):
        assert anchor in anchors(page.parent / target if target else page), f"{target}#{anchor}"


def test_the_reference_names_the_whole_api():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    classes = (nnjit.Network, nnjit.Execution, nnjit.Runtime, nnjit.Buffer, nnjit.Graph)
    members = {name for cls in classes for name in dir(cls) if not name.startswith("_")}
    assert {*nnjit.__all__, *members} - words == set()
