"""Maps the subset names that labelling tools use to the splits train, val and test."""

from collections.abc import Iterable

SPLITS = ("train", "val", "test")
# CVAT calls a task's only subset "default".
_NAMES = {
    "train": ("train", "training", "default"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


def subset_for(split: str, subsets: Iterable[str]) -> str | None:
    """Returns the subset that serves as `split`. A single subset is `train`, unless its name says otherwise."""
    found = sorted(subsets, reverse=True)
    if len(found) == 1 and not is_of_a_split(found[0]):
        return found[0] if split == "train" else None
    return next((subset for name in _NAMES[split] for subset in found if subset.lower() == name), None)


def unused(subsets: Iterable[str]) -> list[str]:
    """Returns the subsets that no split takes."""
    found = set(subsets)
    return sorted(found - {subset_for(split, found) for split in SPLITS})


def is_of_a_split(subset: str) -> bool:
    return any(subset.lower() in names for names in _NAMES.values())
