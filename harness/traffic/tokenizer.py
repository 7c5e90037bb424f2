"""`--tokenizer`: a Hugging Face tokenizer, consulted before the run so that none of its work delays a request."""

from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.traffic.rows import Vocabulary

MIN_WORDS = 32


class Tokenizer:
    def __init__(self, name: str) -> None:
        """Load a tokenizer from a Hugging Face Hub name, a `tokenizer.json`, or a folder that holds one."""
        try:
            import tokenizers
        except ImportError:
            raise InputError("--tokenizer needs the tokenizers package: run pip install '.[hf]' in a clone") from None
        path = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
        local = Path(name).exists() or path.suffix == ".json"
        try:
            kind = tokenizers.Tokenizer
            self._tokenizer: Any = kind.from_file(str(path)) if local else kind.from_pretrained(name)
        except Exception as error:  # The library raises plain `Exception`.
            raise InputError(f"cannot load the tokenizer {name}: {' '.join(str(error).split())[:200]}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.vocabulary = self._exact_vocabulary(name)

    def count(self, texts: list[str]) -> list[int]:
        batches = (texts[start : start + 1000] for start in range(0, len(texts), 1000))
        return [
            len(each) for batch in batches for each in self._tokenizer.encode_batch(batch, add_special_tokens=False)
        ]

    def _exact_vocabulary(self, name: str) -> Vocabulary:
        """The words that are one token both at the start of a text and after a space."""
        words = tuple(word for word in Vocabulary().words if self.count([word, f"{word} {word}"]) == [1, 2])
        if len(words) < MIN_WORDS or self.count([" ".join(words)]) != [len(words)]:
            raise InputError(
                f"the tokenizer {name} does not count common English words as one token each: use --prompts"
            )
        return Vocabulary(words, len(self._tokenizer.encode(words[0])) - 1, is_final=True)
