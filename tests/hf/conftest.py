import pytest


@pytest.fixture(autouse=True)
def _short_prompts_take_the_operators(request, monkeypatch):
    """As they do on a GPU. Every prompt here is short."""
    pytest.importorskip("transformers")
    if request.path.name != "test_cpu_generate.py":
        monkeypatch.setattr("nibtile.hf.layers.latent._SHORT_PROMPT", 0)
