"""The prompt of a checked request: a list of words of its own, to be found among other text and repeated.

It has one right answer, which rounding seldom changes. Imports no numpy.
"""

import random
import re

LISTED_WORDS = 8
OWN_TOKENS = 46
"""About how many tokens a prompt has apart from its filler."""
REPLY_TOKENS = 32
"""This many hold the list and a sentence before it."""
_WORDS = """apple bear bird boot bread brick brush butter cake camel candle carpet castle chair cheese cherry chicken
clock cloud coal coat coffee copper corn cotton cow crown desk diamond dog dragon drum duck eagle egg engine fence
finger fish flag flower forest fork fox frog garlic ghost goat gold grape grass guitar hammer hat helmet honey
ice iron island jacket juice kitchen knife ladder lamp leaf leather lemon lion magnet milk mirror monkey moon mountain
mouse nail needle nest ocean oil onion orange oven owl paint peach pearl pencil pepper piano pig pillow pipe planet
plate pocket potato pump queen rabbit radio rain rice ring robot rocket roof rope rose rubber salad salt sand shark
sheep shell shirt silk silver snake snow soap sock soup spider spoon star steam steel storm sugar sun sword tail tank
tea tent tiger tomato tooth towel tower train truck tunnel turtle violin wagon wall whale wheat wind wing wire
wolf wood wool"""
WORDS = tuple(_WORDS.split())
"""Each is one token in common tokenizers, and none is among the words of other prompts."""
_KNOWN = frozenset(WORDS)


def draw_list(rng: random.Random) -> list[str]:
    return rng.sample(WORDS, LISTED_WORDS)


def prompt_for(words: list[str], before: str, after: str, heading: int) -> str:
    """Its last words start the answer, so a model without a chat template goes on from the list's second word."""
    listed = f'The list is: "{", ".join(words)}".'
    question = f'What is the list? Start your answer with: The list is: "{words[0]}'
    return "\n\n".join(filter(None, [f"Note {heading}.", before, listed, after, question]))


def listed_in(text: str) -> list[str]:
    """The words of a reply that a list may have, in their order."""
    return [word for word in re.findall("[a-z]+", text.lower()) if word in _KNOWN]
