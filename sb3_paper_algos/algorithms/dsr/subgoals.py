"""Bottleneck states, found by recursive normalized cuts (Shi and Malik 2000) of successor maps."""

from collections.abc import Iterator

import numpy as np
from scipy import linalg
from scipy.spatial import distance


def find_best_cut(affinity: np.ndarray) -> tuple[np.ndarray, int, float]:
    """Find the minimum normalized cut along the second generalized eigenvector.

    :param affinity: Shape (sample_count, sample_count).
    :return: The sample indices sorted by that eigenvector, the size of the first side, and the Ncut value.
    """
    degrees = affinity.sum(axis=1)
    _, eigenvector = linalg.eigh(np.diag(degrees) - affinity, np.diag(degrees), subset_by_index=(1, 1))
    order = eigenvector[:, 0].argsort()
    volumes = degrees[order].cumsum()[:-1]
    cuts = volumes - affinity[np.ix_(order, order)].cumsum(axis=0).cumsum(axis=1).diagonal()[:-1]
    ncuts = cuts / volumes + cuts / (degrees.sum() - volumes)
    return order, int(ncuts.argmin()) + 1, float(ncuts.min())


def find_cut_candidates(maps: np.ndarray, sharpness: float, max_ncut: float, min_fraction: float) -> list[int]:
    """Return, for each cut, the indices of the two most similar samples on opposite sides of it.

    :param maps: Shape (sample_count, feature_size).
    :param sharpness: c in W = exp(-c |m_i - m_j| / median distance). Learned features have no fixed scale.
    :param max_ncut: The maximum Ncut value of an accepted cut.
    :param min_fraction: The minimum fraction of all samples on each side of a cut.
    """
    distances = distance.pdist(maps)
    affinity = np.exp(-sharpness * distance.squareform(distances) / (np.median(distances) or 1))
    min_side_size = max(min_fraction * len(maps), 1)

    def split_cluster(members: np.ndarray) -> Iterator[int]:
        if len(members) >= 2 * min_side_size:
            order, first_size, ncut = find_best_cut(affinity[np.ix_(members, members)])
            if ncut <= max_ncut and min(first_size, len(members) - first_size) >= min_side_size:
                first, second = members[order[:first_size]], members[order[first_size:]]
                cross_affinity = affinity[np.ix_(first, second)]
                row, column = np.unravel_index(cross_affinity.argmax(), cross_affinity.shape)
                yield from (int(first[row]), int(second[column]), *split_cluster(first), *split_cluster(second))

    return list(split_cluster(np.arange(len(maps))))
