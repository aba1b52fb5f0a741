"""Everything that differs between `tokenizers` 0.x, which transformers needs, and 1.x."""

from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import Tokenizer

_IS_VERSION_0 = tokenizers.__version__.startswith("0.")

# The cache folder of downloaded tokenizers. 1.x saves them in a format that 0.x can't read.
DOWNLOADS = "tokenizers-0" if _IS_VERSION_0 else "tokenizers"


def parse_tokenizer(text: str) -> Tokenizer:
    """Parse a tokenizer.json, or raise ValueError."""
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # 0.x raises the base class
        raise ValueError(str(error)) from None


def vocabulary_of(tokenizer: Tokenizer) -> dict[str, int]:
    """Return each token's id."""
    return dict(_ready(tokenizer).get_vocab())


class TextEncoder:
    """Turns text into ids, with no padding, truncation or added special tokens.

    It changes the tokenizer that it is given, by adding `special_tokens` to it.
    """

    def __init__(self, tokenizer: Any, special_tokens: Sequence[str]) -> None:
        known = _ready(tokenizer)
        self.added = [token for token in special_tokens if known.token_to_id(token) is None]
        tokenizer.add_special_tokens(list(special_tokens))
        if _IS_VERSION_0:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        else:
            tokenizer.padding = tokenizer.truncation = None
        self._tokenizer = _ready(tokenizer)
        self.special_ids: list[int] = list(map(self._tokenizer.token_to_id, special_tokens))

    def encode(self, text: str) -> list[int]:
        """Return the text's ids. Text that spells a special token stays text."""
        if _IS_VERSION_0:
            self._tokenizer.encode_special_tokens = True  # each time, since pickling loses it
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        encoding = self._tokenizer.encode(
            text, add_special_tokens=False, encode_special_tokens=True
        )
        return list(encoding.ids)


def _ready(tokenizer: Any) -> Any:
    """Return the object that encodes: from 1.0, a tokenizer must be compiled first."""
    return tokenizer if _IS_VERSION_0 else tokenizer.compile()
