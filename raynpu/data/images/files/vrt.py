"""Finds the files that a VRT is made of. Left to itself, GDAL would follow its URLs and might run its Python."""

import re
from pathlib import Path
from xml.etree import ElementTree

from raynpu.errors import InputError

_MOST_BYTES = 64 * 2**20
# The elements, and the keys of metadata and arguments, whose text GDAL opens.
_NAMES_A_FILE = re.compile(r"sourcedataset|dempath|overview_file|[xy]_dataset|.*dataset_filename.*|sourcefilename")
# A URL, a driver's connection string, one of GDAL's virtual file systems, or a description in place of a name.
_IS_NO_PATH = re.compile(r"^[\w+-]{2,}:|://|^/vsi|[<{]")


def sources_of(path: Path) -> tuple[list[Path], list[Path]]:
    """Returns the rasters and the raw binary files that a VRT names. Anything but a local file is refused."""
    rasters: list[Path] = []
    raw_files: list[Path] = []
    for parent in _parsed(path).iter():
        is_raw = _attributes(parent).get("subclass", "").lower() == "vrtrawrasterband"
        for element in parent:
            attributes = _attributes(element)
            tag = _plain(element.tag)
            name = attributes.get("key", attributes.get("name", tag)).lower()
            text = (element.text or "").strip()
            if "pixelfunctioncode" in (tag, *attributes) or (tag == "pixelfunctionlanguage" and text.lower() != "c"):
                raise _refusal(path, "holds code, and opening an image runs none")
            # GDAL takes an attribute wherever it takes an element.
            if name == "root_path" or any(map(_NAMES_A_FILE.fullmatch, attributes)):
                raise _refusal(path, "names a source in a way that cannot be checked")
            if _NAMES_A_FILE.fullmatch(tag) or _NAMES_A_FILE.fullmatch(name):
                is_relative = attributes.get("relativetovrt", "1" if is_raw else "0") != "0"
                (raw_files if is_raw else rasters).append(_local_file(path, text, is_relative))
    return list(dict.fromkeys(rasters)), raw_files


def _parsed(path: Path) -> ElementTree.Element:
    """Parses the XML under an added parent, so that its top element is checked like any other."""
    if path.stat().st_size > _MOST_BYTES:
        raise _refusal(path, f"is larger than {_MOST_BYTES // 2**20} MB")
    parent = ElementTree.Element("file")
    try:
        parent.append(ElementTree.parse(path).getroot())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not a readable image: {error}") from None
    return parent


def _local_file(path: Path, name: str, is_relative: bool) -> Path:
    if _IS_NO_PATH.search(name):
        raise _refusal(path, "names a source that is no local file, and opening an image reaches no network")
    source = path.resolve().parent / name if is_relative else Path(name).absolute()
    if not source.is_file():
        raise InputError(f"{path} is made of {source}, which is missing.")
    return source


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    return {_plain(name): value for name, value in element.attrib.items()}


def _plain(name: str) -> str:
    return name.rpartition("}")[2].lower()


def _refusal(path: Path, reason: str) -> InputError:
    return InputError(f"{path} {reason}. If you trust it, save it as a GeoTIFF with gdal_translate.")
