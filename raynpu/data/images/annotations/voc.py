"""Reads Pascal VOC's folder structure, which CVAT and labelme use for exported masks too."""

from functools import cached_property
from pathlib import Path

from raynpu.data.images.annotations import subsets
from raynpu.data.images.annotations.records import lines_of
from raynpu.data.images.files.folders import by_stem, find_files, images_in
from raynpu.data.images.notes import Notes
from raynpu.data.images.schema import DataConfig
from raynpu.errors import InputError


class VocFolders:
    """The images, masks and split lists under a VOC root."""

    def __init__(self, root: Path, data: DataConfig) -> None:
        self._root = root
        self._data = data
        # Earlier releases of labelme keep arrays under the usual name.
        of_labelme = root / "SegmentationClassPNG"
        self.masks = of_labelme if of_labelme.is_dir() and data.find_tool_files else root / "SegmentationClass"

    @cached_property
    def _lists(self) -> dict[str, Path]:
        found = sorted((self._root / "ImageSets" / "Segmentation").glob("[!.]*.txt"))
        # `trainval` repeats two others.
        return {path.stem: path for path in found if not path.stem.startswith("trainval") or len(found) == 1}

    def has(self, split: str) -> bool:
        """Whether the split exists. A missing root counts as having all, so that reading one names the cause."""
        return split == "train" or bool(self._stems(split)) or not self._root.is_dir()

    def files(self, split: str, notes: Notes) -> dict[str, tuple[Path, Path | None]]:
        """Returns each image of the split with its mask or None, by stem."""
        folder = self._root / "JPEGImages"
        follows_links = self._data.follow_links
        masks = by_stem(self.masks, find_files(self.masks, follows_links=follows_links))
        images = by_stem(folder, images_in(folder, Notes() if self._lists else notes, follows_links))
        stems = self._stems(split) if self._lists else list(dict.fromkeys([*masks, *images]))
        if not stems:
            raise InputError(
                f"{self._root / 'ImageSets/Segmentation'} lists no images for {split}, as {split}.txt would."
            )
        if split == "train" and self._lists:
            self._note_unlisted(masks, notes)
        if self._data.sbd and split == "train":
            sbd = Path(self._data.sbd)
            extra = by_stem(sbd, find_files(sbd, follows_links=follows_links))
            extra |= {path.stem: path for path in sorted(sbd.glob("*.mat"))}
            if not extra:
                raise InputError(f"data.sbd={sbd} holds no masks.")
            # SBD labels most of VOC's validation images too.
            stems = sorted({*stems, *extra} - set(self._stems("val")))
            masks = extra | masks
        for stem in stems:
            if stem not in images:
                notes.leave_out("orphan_labels", f"{masks.get(stem, stem)} has no image in {folder}")
        return {stem: (images[stem], masks.get(stem)) for stem in stems if stem in images}

    def _stems(self, split: str) -> list[str]:
        subset = subsets.subset_for(split, self._lists)
        return lines_of(self._lists[subset]) if subset else []

    def _note_unlisted(self, masks: dict[str, Path], notes: Notes) -> None:
        unlisted = masks.keys() - {stem for split in subsets.SPLITS for stem in self._stems(split)}
        for path in (self._lists[subset] for subset in subsets.unused(self._lists)):
            if own := unlisted.intersection(lines_of(path)):
                notes.leave_out("other_subsets", f"{path} lists images that are in no split, such as {min(own)}")
                unlisted -= own
        if unlisted:
            notes.leave_out("unlisted_images", f"No list names {masks[min(unlisted)]}", len(unlisted))
