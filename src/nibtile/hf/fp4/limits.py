"""Refusing a config whose model would take too long to build, before transformers tries."""

import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch.nn.modules.module import register_module_parameter_registration_hook

from nibtile.checkpoint.errors import fault
from nibtile.checkpoint.weights import Weight

# Configs make a list with an entry for each of these.
_LIMITS = {
    re.compile(r"(n|num)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depths?"): 2**12,
    re.compile(r"(.*_)?(layers|experts|labels|heads|stages|codebooks)|first_k_dense_replace"): 2**20,
}
_SPARE_PARAMETERS = 2**11  # for tied, fused and optional ones


def check_sizes(path: Path, settings: object, key: str = "") -> None:
    """`settings` is a config's JSON, or the part of it under `key`."""
    if isinstance(settings, dict):
        for name, value in settings.items():
            check_sizes(path, value, str(name))
    elif isinstance(settings, list):
        for value in settings:
            check_sizes(path, value, key)
    elif isinstance(settings, int):
        most = next((most for pattern, most in _LIMITS.items() if pattern.fullmatch(key)), settings)
        if settings > most:
            raise fault(path, f"has {key} = {settings:,}, but the limit is {most:,}")


@contextlib.contextmanager
def fillable_from(weights: Mapping[str, Weight], path: Path) -> Iterator[None]:
    """Stops this thread's building of a model as soon as that has far more parameters than there are weights."""
    left = _SPARE_PARAMETERS + 4 * sum(each.shape[0] if len(each.shape) == 3 else 1 for each in weights.values())
    builder = threading.get_ident()

    def count(*_: object) -> None:
        nonlocal left
        if threading.get_ident() == builder and (left := left - 1) < 0:
            raise fault(path, f"describes a model with far more layers than the {len(weights):,} stored weights fill")

    with register_module_parameter_registration_hook(count):
        yield
