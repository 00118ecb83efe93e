"""Finds the images that are copies of one another: resaved, resized, brightened, mirrored or turned."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash
from PIL import Image
from scipy import fft, ndimage, sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from raynpu.data.images.files.readers import Pixels

_SIDE = 16
# A cell and its neighbours, in each of several thumbnails.
_AROUND = (1, 3, 3)
# What is kept of each image. A blank one has the digest 0, since it has nothing that a model could memorise.
LIKENESS = np.dtype([("digest", "<u8"), ("thumbnail", "<f2", (_SIDE, _SIDE)), ("foreground", "?", (_SIDE, _SIDE))])

_ROBOFLOW_VARIANT = re.compile(r"(_(jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-f]+.*", re.IGNORECASE)
# In 8-bit levels. The rounding of a faint image is not to be magnified into a difference.
_LEAST_CONTRAST = 12
_NEIGHBOURS = 8
_FREQUENCIES = 6
_PAIRS_AT_ONCE = 8192
# Correlations of two thumbnails.
_ALIKE = 0.8
_COPY = 0.85
# The most that one cell of a copy's thumbnail differs, in standard deviations of the image. At an edge, which resizing
# moves a little, a share of the edge's height is added.
_LARGEST_DIFFERENCE = 0.25
_SHARE_OF_AN_EDGE = 0.2
# Two shots of one scene have their own noise, which is opposite in more than this share of the cells.
_OPPOSITE_NOISE = 0.08
# More images than this that look alike are parts under one camera, or frames of a film.
_LARGEST_FAMILY = 64
# Among those, copies are a few that lie this many times closer to each other than to any of the rest.
_LARGEST_FAMILY_IN_A_CROWD = 12
_ISOLATION = 1.5


@dataclass(frozen=True)
class _Pairs:
    """Pairs of images that look alike, as parallel arrays."""

    first: np.ndarray
    second: np.ndarray
    distance: np.ndarray
    could_be_copies: np.ndarray
    differ_in_noise: np.ndarray


def likeness_of(pixels: Pixels, labels: np.ndarray) -> np.ndarray:
    """Returns the LIKENESS record by which copies of an image are found: a digest and two thumbnails."""
    if isinstance(pixels, Image.Image):
        grey = np.asarray(pixels.convert("L"), np.float32)
        contrast = max(float(grey.std()), _LEAST_CONTRAST)
    else:
        grey = np.nan_to_num(pixels).mean(2)
        contrast = float(grey.std(dtype=np.float64))
    record = np.zeros((), LIKENESS)
    if grey.min() == grey.max():
        return record
    record["digest"] = xxhash.xxh3_64_intdigest(pixels.tobytes(), seed=grey.shape[1])
    thumbnail = np.asarray(Image.fromarray(grey).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), np.float64)
    record["thumbnail"] = (thumbnail - thumbnail.mean()) / contrast
    foreground = labels > 0
    for axis, length in enumerate(labels.shape):
        foreground = np.logical_or.reduceat(foreground, np.arange(_SIDE) * length // _SIDE, axis)
    record["foreground"] = foreground
    return record


def groups_of_copies(names: list[str], likenesses: np.ndarray, pixels: sparse.csr_array) -> np.ndarray:
    """Returns a group number for each image, shared with its copies and with Roboflow's variants of it.

    `pixels` is [images, classes]. Images that differ in their noise alone may be copies or different objects. They are
    one group, unless it would be the only group with some class.
    """
    digests = likenesses["digest"]
    distinct = np.unique(digests, return_index=True)[1]
    distinct = np.sort(distinct[likenesses["thumbnail"][distinct].any((1, 2))])
    same = [
        *_with_the_same(digest or None for digest in digests.tolist()),
        *_with_the_same(_ROBOFLOW_VARIANT.sub("", name) for name in names),
    ]
    near, differ_in_noise = _near_copies(likenesses[distinct])
    certain = np.concatenate([np.array(same, np.int64).reshape(-1, 2), distinct[near[~differ_in_noise]]])
    doubtful = distinct[near[differ_in_noise]]
    groups = _components(np.concatenate([certain, doubtful]), len(names))
    has_class = classes_of_groups(groups, pixels)
    has_a_class_alone = (has_class @ (has_class.sum(0) == 1)) > 0
    return _components(np.concatenate([certain, doubtful[~has_a_class_alone[groups[doubtful[:, 0]]]]]), len(names))


def classes_of_groups(groups: np.ndarray, pixels: sparse.csr_array) -> sparse.csr_array:
    """Returns a matrix [groups, classes], with 1 where some image of the group has the class."""
    membership = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
    return ((membership @ pixels) > 0).astype(np.int64)


def _with_the_same(keys: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """Yields (the first index with the same key, index) for each key that is not None."""
    firsts: dict[Hashable, int] = {}
    return ((firsts.setdefault(key, index), index) for index, key in enumerate(keys) if key is not None)


def _components(links: np.ndarray, count: int) -> np.ndarray:
    graph = sparse.coo_array((np.ones(len(links)), tuple(links.T)), (count, count))
    return np.asarray(csgraph.connected_components(graph, directed=False)[1])


def _near_copies(likenesses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index pairs of inexact copies, [pairs, 2], and whether each pair differs in its noise."""
    if (count := len(likenesses)) < 2:
        return np.zeros((0, 2), np.int64), np.zeros(0, bool)
    pairs = _alike(likenesses)
    links = np.stack([pairs.first, pairs.second], 1)
    families = _families(pairs, count)
    are_copies = pairs.could_be_copies & (families[pairs.first] == families[pairs.second])
    return links[are_copies], pairs.differ_in_noise[are_copies]


def _alike(likenesses: np.ndarray) -> _Pairs:
    """Returns the similar pairs. Each image is compared with its nearest few, so the time is almost linear."""
    count = len(likenesses)
    spectra = fft.dctn(likenesses["thumbnail"].astype(np.float32), axes=(1, 2), norm="ortho")
    # Mirroring changes only the signs of a spectrum, and a quarter turn transposes it.
    coarse = np.abs(spectra[:, :_FREQUENCIES, :_FREQUENCIES])
    rows, columns = np.triu_indices(_FREQUENCIES)
    points = (coarse[:, rows, columns] + coarse[:, columns, rows])[:, 1:]
    points /= np.linalg.norm(points, axis=1, keepdims=True).clip(min=1e-9)
    nearest = KDTree(points).query(points, min(_NEIGHBOURS + 1, count), eps=2, workers=-1)[1]
    ends = np.stack([np.arange(count).repeat(nearest.shape[1]), nearest.ravel()])
    ends = ends[:, ends[0] != ends[1]]
    first, second = np.divmod(np.unique(ends.min(0) * count + ends.max(0)), count)
    parts = (slice(start, start + _PAIRS_AT_ONCE) for start in range(0, len(first), _PAIRS_AT_ONCE))
    compared = [_compare(likenesses[first[part]], likenesses[second[part]]) for part in parts]
    correlation, could_be_copies, differ_in_noise = map(np.concatenate, zip(*compared, strict=True))
    kept = correlation >= _ALIKE
    # A graph takes a distance of 0 for no link.
    distance = np.sqrt((1 - correlation[kept].astype(np.float64)).clip(min=1e-7))
    return _Pairs(first[kept], second[kept], distance, could_be_copies[kept], differ_in_noise[kept])


def _compare(ones: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compares pairs of thumbnails under every rotation and mirroring.

    Returns for each pair its best correlation, whether it could be a copy, and whether its noise differs.
    """
    one, other = (each["thumbnail"].astype(np.float32) for each in (ones, others))
    norms = [np.linalg.norm(each, axis=(1, 2), keepdims=True) for each in (one, other)]
    # A copy may be brighter or fainter, so both get the contrast of the fainter.
    norm = np.minimum(*norms)
    one *= norm / norms[0]
    other *= norm / norms[1]
    correlations = np.stack([np.einsum("nij,nij->n", one, view) for view in _turned(other)]) / norm.ravel() ** 2
    could_be_copies = np.zeros(len(one), bool)
    share_noise = np.zeros(len(one), bool)
    views = zip(correlations, _turned(other), _turned(others["foreground"]), strict=True)
    for turn, (correlation, view, foreground) in enumerate(views):
        close = np.flatnonzero(correlation >= _COPY)
        close = close[_labels_agree(ones["foreground"][close], foreground[close])]
        edges = ndimage.morphological_gradient(one[close] + view[close], _AROUND) / 2
        # A symmetric part looks like any other one turned, so a turned copy has to fit closely, in its noise too.
        tolerance = _LARGEST_DIFFERENCE / 2 if turn else _LARGEST_DIFFERENCE + _SHARE_OF_AN_EDGE * edges
        close = close[(np.abs(one[close] - view[close]) <= tolerance).all((1, 2))]
        share_noise[close] |= _opposite_noise(one[close], view[close]) <= _OPPOSITE_NOISE
        could_be_copies[close] |= share_noise[close] | (turn == 0)
    return correlations.max(0), could_be_copies, ~share_noise


def _labels_agree(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether most of each foreground lies on the other of its pair. Resizing loses and adds stray pixels."""
    agree = (ones & others).any((1, 2)) | ~ones.any((1, 2))
    for own, theirs in ((ones, others), (others, ones)):
        agree &= 2 * (own & ~ndimage.maximum_filter(theirs, _AROUND)).sum((1, 2)) <= own.sum((1, 2))
    return agree


def _opposite_noise(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the share of cells that are clearly brighter than their neighbours in one, darker in the other."""
    one, other = (each - ndimage.uniform_filter(each, _AROUND) for each in (ones, others))
    least = (np.median(np.abs(one - other), (1, 2), keepdims=True) / 3).clip(min=5e-4) if len(one) else 0
    return np.asarray(((one * other < 0) & (np.minimum(np.abs(one), np.abs(other)) > least)).mean((1, 2)))


def _turned(squares: np.ndarray) -> list[np.ndarray]:
    """Returns the eight rotations and mirror images of a stack of squares."""
    return [np.rot90(each, turns, (1, 2)) for each in (squares, squares[:, ::-1]) for turns in range(4)]


def _families(pairs: _Pairs, count: int) -> np.ndarray:
    """Returns a cluster number for each image, shared by a few that are closer to each other than to the rest."""
    graph = sparse.csr_array(
        (pairs.distance, (pairs.first.astype(np.int32), pairs.second.astype(np.int32))), (count,) * 2
    )
    tree = csgraph.minimum_spanning_tree(graph).tocoo()
    largest = min(_LARGEST_FAMILY, max(count // 3, 2))
    families = np.arange(count)
    # The clusters grow from the closest pair on. Each has its members, and the longest link that it needed.
    cluster_of = list(range(count))
    members = [[index] for index in range(count)]
    longest = [0.0] * count
    for distance, first, second in sorted(zip(tree.data.tolist(), tree.row.tolist(), tree.col.tolist(), strict=True)):
        smaller, larger = sorted((cluster_of[first], cluster_of[second]), key=lambda cluster: len(members[cluster]))
        for cluster in (smaller, larger):
            is_few = len(members[cluster]) <= min(largest, _LARGEST_FAMILY_IN_A_CROWD)
            if is_few and distance >= _ISOLATION * longest[cluster]:
                families[members[cluster]] = cluster
        for member in members[smaller]:
            cluster_of[member] = larger
        members[larger] += members[smaller]
        members[smaller] = []
        longest[larger] = distance
    for cluster, its_members in enumerate(members):
        if len(its_members) <= largest:
            families[its_members] = cluster
    return families
