"""Reads masks in their common formats, into class indices."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from raynpu.data.images.headers import loaded, open_image
from raynpu.data.images.notes import Notes
from raynpu.data.images.rasters import Window, open_raster, read_bands
from raynpu.data.images.readers import IGNORED, upright
from raynpu.errors import InputError

_UNKNOWN = -2
Color = tuple[int, int, int]


@dataclass(frozen=True)
class MaskReader:
    classes: int
    ignore_index: int | None
    label_map: dict[int, int]
    colors: list[Color] | None
    # Whether a palette's colours count, or its indices alone.
    heeds_palettes: bool
    # Whether what is fully transparent is unlabelled, whatever colour an editor has left under it.
    heeds_alpha: bool

    def read(self, path: Path, notes: Notes, window: Window | None = None) -> tuple[np.ndarray, bool]:
        """Class indices with IGNORED, and whether the file states its own orientation."""
        if path.suffix.lower() == ".mat":
            return self.decode(_sbd_labels(path), path), False
        stored, palette, orientation = _read_window(path, window) if window else _read_whole(path)
        if stored.ndim == 3:
            return self._from_channels(stored, path), orientation != 1
        if stored.dtype.kind == "f" and (fractions := stored[stored != stored.round()]).size:
            raise InputError(f"{path} holds the value {fractions[0]:g}, which is no class index.")
        stored = stored.astype(np.int64)
        if palette and self.heeds_palettes:
            return self._from_palette(stored, palette, path, notes), orientation != 1
        labels = self.decode(stored, path)
        if self.heeds_palettes:
            for grey in np.flatnonzero(np.bincount(stored.ravel())[:256]).tolist():
                notes.labels_of_colors[str([grey] * 3)] = str(self._table[grey]), str(path)
        return labels, orientation != 1

    def _from_palette(self, stored: np.ndarray, palette: list[Color], path: Path, notes: Notes) -> np.ndarray:
        used = np.flatnonzero(np.bincount(stored.ravel())).tolist()
        # Palettes are filled up with a repeated colour, which then says nothing about an index such as 255.
        shown = {
            index: palette[index]
            for index in used
            if index < len(palette) and (index < self.classes or palette[index] not in palette[:index])
        }
        is_distinct = len(set(shown.values())) == len(shown)
        if self.colors and not self.label_map and is_distinct and set(shown.values()) <= set(self.colors):
            table = self._table[:256].copy()
            for index, color in shown.items():
                table[index] = self._labels_of_colors[color]
            labels = table[stored]
            if labels.min() == _UNKNOWN:
                self.decode(stored[labels == _UNKNOWN], path)
            return labels
        labels = self.decode(stored, path)
        for index, color in shown.items():
            notes.colors_of_indices[str(index)] = str(list(color)), str(path)
            if color not in palette[:index] and is_distinct:
                notes.labels_of_colors[str(list(color))] = str(self._table[index]), str(path)
        return labels

    @cached_property
    def _labels_of_colors(self) -> dict[Color, int]:
        return {
            color: IGNORED if label >= self.classes or label == self.ignore_index else label
            for label, color in enumerate(self.colors or [])
        }

    def decode(self, stored: np.ndarray, path: Path) -> np.ndarray:
        labels = self._table[np.where((stored >= 0) & (stored < 65536), stored, 65536)]
        if labels.min() == _UNKNOWN:
            value = stored[labels == _UNKNOWN][0]
            raise InputError(
                f"{path} holds label {value}, beyond the {self.classes} classes. Raise data.classes, set "
                f"data.ignore_index={value}, or give it a class with data.label_map."
            )
        return labels

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.full(65537, _UNKNOWN, np.int16)
        unmapped = {label: label for label in [*range(self.classes), self.ignore_index or 0]}
        for stored, label in (unmapped | self.label_map).items():
            if not 0 <= stored < 65536:
                continue
            if label in (self.ignore_index, IGNORED):
                table[stored] = IGNORED
            elif 0 <= label < self.classes:
                table[stored] = label
        return table

    def _from_channels(self, stored: np.ndarray, path: Path) -> np.ndarray:
        if self.heeds_alpha and stored.shape[2] in (2, 4) and stored[..., -1].any():
            stored = stored * (stored[..., -1:] > 0)
        if stored.shape[2] == 2 or (not self.colors and (stored[..., :3] == stored[..., :1]).all()):
            return self.decode(stored[..., 0], path)
        if not self.colors:
            raise InputError(f"{path} is an RGB mask. List the classes' colours in data.colors.")
        packed = stored[..., :3].astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
        labels = np.full(packed.shape, _UNKNOWN, np.int16)
        for (red, green, blue), label in self._labels_of_colors.items():
            labels[packed == (red << 16 | green << 8 | blue)] = label
        if labels.min() == _UNKNOWN:
            raise InputError(
                f"{path} holds the colour {stored[labels == _UNKNOWN][0, :3].tolist()}, which data.colors lacks."
            )
        return labels


def _sbd_labels(path: Path) -> np.ndarray:
    from scipy.io import loadmat, matlab

    try:
        return np.asarray(loadmat(path, simplify_cells=True)["GTcls"]["Segmentation"])
    except (OSError, ValueError, KeyError, TypeError, matlab.MatReadError) as error:
        raise InputError(f"{path} is not an SBD class mask: {error!r}") from None


def _read_whole(path: Path) -> tuple[np.ndarray, list[Color], int]:
    with open_image(path) as mask:
        if mask.format == "JPEG":
            raise InputError(f"{path} is a JPEG, whose compression changes labels. Masks must be PNG or the like.")
        orientation = loaded(mask)
        channels = (mask.getpalette() or []) if mask.mode == "P" else []
        palette = list(zip(channels[::3], channels[1::3], channels[2::3], strict=True))
        return np.asarray(upright(mask, orientation)), palette, orientation


def _read_window(path: Path, window: Window) -> tuple[np.ndarray, list[Color], int]:
    with open_raster(path) as raster:
        stored = read_bands(raster, window)
        has_palette = raster.colorinterp[0].name == "palette" and stored.dtype == np.uint8
        palette = [color[:3] for color in raster.colormap(1).values()] if has_palette else []
    return stored[..., 0] if stored.shape[2] == 1 else stored, palette, 1
