"""Keeping the libraries' own messages out of a command's output."""

import huggingface_hub.utils
import transformers.utils.logging


def quieten(keep_progress: bool) -> None:
    transformers.utils.logging.set_verbosity_error()
    huggingface_hub.utils.logging.set_verbosity_error()
    if not keep_progress:
        transformers.utils.logging.disable_progress_bar()
