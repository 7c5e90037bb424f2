"""Whether something is rarer in one group than in another."""

import numpy as np
from numpy.typing import ArrayLike


def chance_of_so_few(hits: ArrayLike, sizes: ArrayLike, other_hits: ArrayLike, other_sizes: ArrayLike) -> float:
    """Fisher's exact test, one-sided, over strata. Each argument has an entry for each stratum.

    It is the chance that the first group gets no more hits than it has, if each stratum deals its hits at random.
    """
    from scipy.stats import hypergeom  # SciPy is slow to import.

    counts = np.arange(np.sum(hits) + 1)
    chances = np.ones(1)
    for own, size, others, other_size in np.transpose([hits, sizes, other_hits, other_sizes]):
        in_stratum = hypergeom.pmf(counts, size + other_size, own + others, size)
        chances = np.convolve(chances, in_stratum)[: len(counts)]
    return float(chances.sum())
