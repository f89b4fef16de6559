"""The vLLM plugin. vLLM calls `register` in each of its processes, through the entry point in `pyproject.toml`."""

import logging
import multiprocessing
import os

TESTED_RELEASES = ("0.36.0",)
SWITCH = "NIBTILE_VLLM"

logger = logging.getLogger("vllm.nibtile")  # vLLM shows only what is logged under its own name


def register() -> None:
    """It leaves CUDA alone, since vLLM may yet fork. Layers are chosen later, in the process that loads the model."""
    if os.environ.get(SWITCH, "").lower() in ("0", "false", "off", "no"):
        return
    import vllm

    if vllm.__version__.partition("+")[0] in TESTED_RELEASES:
        from nibtile.vllm.loading import register_loaders

        register_loaders()
    elif multiprocessing.parent_process() is None:
        message = "nibtile runs no layer: it was tested with vLLM %s, and this is %s."
        logger.info(message, " and ".join(TESTED_RELEASES), vllm.__version__)
