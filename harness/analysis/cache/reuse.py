"""The prompt tokens that a cache which never evicts would have held for each request of a trial.

A request can reuse two things: the turns that it continues, with their answers, and the start of any earlier prompt,
by its outline. The requests are played in the order in which they were sent, from the first of the warm-up.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.traffic.outline import ALL_NEW, Outline, Piece

USUAL_BLOCK_TOKENS = 16
COLUMNS = ["outline", "continues", "had_reasoning"]


class _Prompt(NamedTuple):
    pieces: list[Piece]
    tokens_per_unit: float
    """What a size of 1 in those pieces amounts to."""
    parent: "_Prompt | None"
    left_tokens: float
    """What it leaves in a cache for a turn that continues it."""
    row: int


class _Cache:
    def __init__(self) -> None:
        self._served: set[int] = set()
        self._longest: dict[tuple[int, str], int] = {}
        self._nodes: dict[tuple[int, Piece], int] = {}
        """A trie. Each key is a node and a piece that has followed it."""

    def serve(self, prompt: _Prompt) -> float:
        """Return the tokens that it held of this prompt, and hold all of it from now on."""
        return max(self._serve_history(prompt), prompt.tokens_per_unit * self._serve_pieces(prompt.pieces))

    def _serve_history(self, prompt: _Prompt) -> float:
        self._served.add(prompt.row)
        earlier = prompt.parent
        while earlier and earlier.row not in self._served:
            self._served.add(earlier.row)
            earlier = earlier.parent
        return earlier.left_tokens if earlier else 0

    def _serve_pieces(self, pieces: list[Piece]) -> int:
        node = held = 0
        for piece in pieces:
            longest = self._longest.get((node, piece.name), 0)
            held += min(longest, piece.size)
            self._longest[node, piece.name] = max(longest, piece.size)
            node = self._nodes.setdefault((node, piece), len(self._nodes) + 1)
        return held


class Reuse:
    def __init__(self, requests: pd.DataFrame) -> None:
        """`requests` are all those of one trial."""
        requests = requests.assign(**requests.reindex(columns=COLUMNS))
        self._requests = requests
        self.prompt_tokens = requests.prompt_tokens.astype(float).fillna(requests.requested_prompt_tokens.astype(float))
        self.block_tokens = math.gcd(USUAL_BLOCK_TOKENS, *requests.cached_tokens.dropna().astype(int))
        """A cache reuses only whole blocks. Their size shows in the counts that the replies give."""
        self._is_known = requests.outline.notna() & self.prompt_tokens.notna()
        self.is_possible = bool(requests.outline.dropna().ne(ALL_NEW).any() or requests.continues.notna().any())
        self._prompts = self._read_prompts() if self.is_possible else {}

    def tokens(self, replicas: "pd.Series[str] | None" = None) -> "pd.Series[float]":
        """With `replicas`, each has a cache of its own. A request's tokens are NaN if they cannot be known."""
        models = self._requests.model
        names = (models if replicas is None else models + " " + replicas.fillna("")).to_dict()
        caches: defaultdict[str, _Cache] = defaultdict(_Cache)
        held = pd.Series({row: caches[names[row]].serve(each) for row, each in self._prompts.items()}, dtype=float)
        return self._usable(held).where(self._is_known)

    def is_placed(self, replicas: "pd.Series[str]") -> "pd.Series[bool]":
        """Whether the replica is known for a request, and for the turn that it continues."""
        lost = set(replicas.index[replicas.isna()])
        orphans = [row for row, each in self._prompts.items() if each.parent and each.parent.row in lost]
        return replicas.notna() & ~replicas.index.isin(orphans)

    def older_turn_tokens(self) -> "pd.Series[float]":
        """What each request would find in a cache that last saw its session two turns before it."""
        parents = {row: each.parent for row, each in self._prompts.items() if each.parent}
        held = pd.Series({row: each.parent.left_tokens for row, each in parents.items() if each.parent}, dtype=float)
        return self._usable(held)

    def _usable(self, held: "pd.Series[float]") -> "pd.Series[float]":
        """The last token of a prompt is always computed, since it gives the first of the answer."""
        tokens = held.reindex(self._requests.index, fill_value=0).clip(upper=self.prompt_tokens - 1).round()
        return tokens // self.block_tokens * self.block_tokens

    def _read_prompts(self) -> dict[int, _Prompt]:
        """Those that a server is known to have read, by their rows, in the order of sending."""
        requests = self._requests
        # Reasoning is not sent back, so the next turn parts from such a reply at its first token.
        answer_tokens = requests.tokens.astype(float).fillna(1).mask(requests.had_reasoning.eq(True), 1)
        was_read = requests.ok | requests.first_output_s.notna()
        table = pd.DataFrame(
            {
                "session": requests.id.str.replace(r"(_[0-9]+)?(~[0-9]+)?$", "", regex=True),
                "turn": requests.turn,
                "continues": requests.continues,
                "outline": requests.outline.astype(object).fillna(ALL_NEW),
                "prompt_tokens": self.prompt_tokens.fillna(0),
                "left_tokens": (self.prompt_tokens + answer_tokens - 1).fillna(0),
            }
        ).loc[requests.sent_s[was_read].sort_values(kind="stable").index]
        prompts: dict[int, _Prompt] = {}
        turns: dict[tuple[str, float], _Prompt] = {}
        for row, session, turn, continues, text, prompt_tokens, left_tokens in table.itertuples():
            parent = turns.get((session, continues))
            if text:
                outline = Outline.decode(text)
                pieces = outline.pieces
                tokens_per_unit = prompt_tokens / outline.length
            elif parent:
                pieces = parent.pieces
                tokens_per_unit = parent.tokens_per_unit
            else:
                pieces = []
                tokens_per_unit = 0
            prompts[row] = _Prompt(pieces, tokens_per_unit, parent, left_tokens, row)
            if not np.isnan(turn):
                turns[session, turn] = prompts[row]
        return prompts
