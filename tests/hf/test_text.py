"""From a prompt to tokens, and from tokens to streamed text."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import transformers  # isort: skip

from nibtile.hf.generation import text


def byte_tokenizer():
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({each: number for number, each in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "[{{ messages[0].content }}]<end>"
    return tokenizer


@given(st.text(min_size=1), st.text())
def test_streamed_text_is_the_whole_text(prompt, answer):
    tokenizer = byte_tokenizer()
    pieces = text.Pieces(tokenizer, text.encode(tokenizer, prompt, raw=True), {tokenizer.eos_token_id})
    assert "".join(map(pieces.add, [*tokenizer(answer).input_ids, tokenizer.eos_token_id])) == answer


def test_a_prompt_that_spells_a_control_token_stays_text():
    tokenizer = byte_tokenizer()
    ids = text.encode(tokenizer, "a<end>{{ b }}", raw=False).tolist()
    assert ids.count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(ids) == "[a<end>{{ b }}]<end>"
