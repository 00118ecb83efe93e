"""Chooses the samples that `data.val_fraction` holds out."""

import re

import numpy as np
import xxhash
from scipy import sparse

from raynpu.data.images.splitting.copies import classes_of_groups


def hash_fractions(names: list[str]) -> np.ndarray:
    """Hashes each name to a number from 0 to 1. Roboflow's variants of an image get the same number."""
    stems = (re.sub(r"\.rf\.[0-9a-f]+.*", "", name) for name in names)
    return np.array([xxhash.xxh3_64_intdigest(stem.encode(errors="surrogateescape")) / 2**64 for stem in stems])


def hold_out(names: list[str], groups: np.ndarray, pixels: sparse.csr_array, fraction: float) -> np.ndarray:
    """Returns whether each sample is held out. `groups` gives copies one number. `pixels` is [samples, classes].

    The hash of a group's first name decides its side. Then a few groups change sides, so that each class is trained on
    and, if two groups have it, held out as well.
    """
    by_name = np.array(sorted(range(len(names)), key=names.__getitem__))
    places = hash_fractions(names)[by_name[np.unique(groups[by_name], return_index=True)[1]]]
    sides = _SplitBalancer(classes_of_groups(groups, pixels), places, places < fraction)
    sides.share_classes()
    return np.asarray(sides.is_held_out[groups])


class _SplitBalancer:
    """Tracks which groups are held out, and how many groups on each side have each class."""

    def __init__(self, has_class: sparse.csr_array, places: np.ndarray, is_held_out: np.ndarray) -> None:
        self.is_held_out = is_held_out
        self._places = places
        self._by_group = has_class
        self._by_class = self._by_group.T.tocsr()
        self._held_out = self._by_class @ is_held_out
        self._trained = self._by_class @ ~is_held_out

    def share_classes(self) -> None:
        """Moves groups until each class is in training and, where possible, held out too."""
        rarest_first = np.argsort(self._held_out + self._trained, kind="stable").tolist()
        for label in rarest_first:
            if self._held_out[label] and not self._trained[label]:
                self._move(self._holders(label, held_out=True)[-1])
        for label in rarest_first:
            if self._trained[label] > 1 and not self._held_out[label]:
                self._hold_out_one_with(label)

    def _hold_out_one_with(self, label: int) -> None:
        candidates = self._holders(label, held_out=False)
        if (spare := next(filter(self._is_spare, candidates), None)) is not None:
            self._move(spare)
            return
        # Each is the last of another class in training, so a held-out group of that class has to come back for it.
        for candidate in candidates:
            moved = [candidate]
            self._move(candidate)
            for other in self._classes(candidate):
                returning = [] if self._trained[other] else self._holders(other, held_out=True)[::-1]
                if (spare := next(filter(self._is_spare, returning), None)) is not None:
                    moved.append(spare)
                    self._move(spare)
            if self._trained[self._classes(candidate)].all():
                return
            for group in moved:
                self._move(group)

    def _is_spare(self, group: int) -> bool:
        """Whether the group can change sides without taking the last sample of a class with it."""
        side = self._held_out if self.is_held_out[group] else self._trained
        return bool((side[self._classes(group)] > 1).all())

    def _move(self, group: int) -> None:
        change = -1 if self.is_held_out[group] else 1
        self._held_out[self._classes(group)] += change
        self._trained[self._classes(group)] -= change
        self.is_held_out[group] = change > 0

    def _holders(self, label: int, held_out: bool) -> list[int]:
        """Returns the groups on one side that have the class, in the order of their hashes."""
        groups = _columns(self._by_class, label)
        return sorted(groups[self.is_held_out[groups] == held_out].tolist(), key=self._places.__getitem__)

    def _classes(self, group: int) -> np.ndarray:
        return _columns(self._by_group, group)


def _columns(matrix: sparse.csr_array, row: int) -> np.ndarray:
    return np.asarray(matrix.indices[matrix.indptr[row] : matrix.indptr[row + 1]])
