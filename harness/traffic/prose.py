"""A small English grammar, over words that are one token each in common tokenizers. Imports no numpy.

Every kind of word has some of four letters, since only those are used where a word is several tokens. No noun or
adjective starts with a vowel, so that "a" fits them all.
"""

import random
from collections.abc import Sequence

KINDS = {
    "the": "the the the the the a a this that each one his her their our",
    "adjective": "good long high new great small large little big young dark cold warm fine real full "
    "white black green blue red hard simple strong short clean",
    "person": "man woman child friend teacher doctor student driver father mother king team girl boy cook host writer",
    "thing": "book door table letter picture paper box key map plan list story report song game note card boat "
    "car ship ball bag stone window question message tool",
    "place": "house city road tree river school market garden room town hill lake park farm field church station",
    "did": "found took made kept left sold held lost used brought wanted needed checked opened moved showed carried",
    "do": "find take make keep sell hold use bring check open move show read see",
    "went": "went came walked returned ran",
    "said": "said knew thought heard felt",
    "will": "will must can could would should may might",
    "near": "near from in at by behind outside past",
    "to": "to to into through over",
    "when": "when once because after before while if",
    "they": "they he she we you",
    "time": "day week year night morning",
    "end": ". . . . . . . . . . . . and but then",
}
"""A word that is repeated is drawn more often."""
SENTENCES = (
    "the person did the adjective thing near the place end",
    "the adjective person went to the place when the person did the thing end",
    "they said they will do the thing near the adjective place end",
    "the time the person went to the adjective place end",
    "the person near the place will do the adjective thing end",
    "they did the thing when they went to the place end",
    "the person said the adjective person did the thing end",
    "they will do the thing the time end",
)
TITLE = "adjective person did adjective thing near adjective place"
"""It has no articles, so that few words tell many prompts apart."""
WORDS = tuple(dict.fromkeys(word for words in KINDS.values() for word in words.split()))


class Grammar:
    def __init__(self, words: Sequence[str]) -> None:
        """It uses only these words. Any of them stands in for a kind of which there is none."""
        allowed = set(words)
        kinds = {kind: [word for word in own.split() if word in allowed] or words for kind, own in KINDS.items()}
        self.title = [kinds[kind] for kind in TITLE.split()]
        """The words that each place of a title may have."""
        self._sentences = [[kinds[kind] for kind in each.split()] for each in SENTENCES]

    def sentences(self, count: int, rng: random.Random) -> list[tuple[str, ...]]:
        """Draw about that many, with as many of each form."""
        drawn: list[tuple[str, ...]] = []
        for form in self._sentences:
            columns = [rng.choices(words, k=count // len(SENTENCES)) for words in form]
            drawn += zip(*columns, strict=True)
        rng.shuffle(drawn)
        return drawn

    def typical_words(self, count: int) -> list[str]:
        """About that many words, each as often as a long text has it."""
        words = sorted(word for sentence in self.sentences(2000, random.Random(0)) for word in sentence)
        step = len(words) // count
        return words[step // 2 :: step]
