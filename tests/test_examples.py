import re
import runpy

import pytest

from nibtile.audit.comparing import relative_error
from nibtile.mla import reference
from tests.support.helpers import ROOT, run_python, run_samples, skip_without_the_hub

pytestmark = pytest.mark.slow
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def test_quantize_weights():
    skip_without_the_hub()
    printed = run_python("examples/quantize_weights.py")
    rows = re.findall(r"saves [\d.]+ MB \((\d+)%\); output error ([\d.]+)%", printed)
    assert [saved for saved, _ in rows] == ["72", "72", "73"]
    nearest, search, mxfp4 = (float(error) for _, error in rows)
    assert 5 < search < nearest < mxfp4 < 13


def test_finetune_lora(tmp_path):
    skip_without_the_hub()
    printed = run_python("examples/finetune_lora.py", str(tmp_path / "adapter"))
    before, after, reloaded = map(float, re.findall(r"^loss \w+ \w+: ([\d.]+)", printed, re.MULTILINE))
    assert after < before / 2
    assert reloaded == after
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_paged_serving(capsys):
    """Each decode step, which a GPU replays from one graph, is held against the definition."""
    example = runpy.run_path(str(ROOT / "examples" / "paged_serving.py"))
    decode, errors = example["Server"].decode, []

    def checked(server):
        out, tensors = decode(server), (*server.q.split([128, 64], -1), *server.caches, server.lengths, server.weight)
        errors.append(relative_error(out, reference.prefill(*tensors, scale=0.1352, block_table=server.table)[0]))

    example["Server"].decode = checked
    example["main"]()
    assert f"in {len(errors)} steps" in capsys.readouterr().out
    assert all(error <= 8e-3 for error in errors)


# Its samples need ranks, so `tests/parallel` runs them.
@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if "```python" in text and page != "docs/parallel.md"]
)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    if re.search(r"```python[^`]*HuggingFaceTB/", PAGES[page]):
        skip_without_the_hub()
    monkeypatch.chdir(tmp_path)
    run_samples(page)


@pytest.mark.parametrize("page", PAGES)
def test_the_docs_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
