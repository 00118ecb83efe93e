"""Stores a journal on a store that cannot append, by uploading its new lines as separate tail files."""

from pathlib import Path

from raynpu.storage import Location

_TAILS = "journal-tails"
# Below this a journal is always uploaded whole.
_SMALL_BYTES = 1 << 20
_MAX_TAILS = 1000


def read_journal(run: Location, name: str) -> bytes:
    """Returns a stored journal joined with its tail files. Raises OSError if the run has no such journal."""
    content = bytearray((run / name).read())
    for offset, tail in _tails(run, name):
        if offset == len(content):
            content += tail.read()
    return bytes(content)


def stored_size(run: Location, name: str) -> int:
    """Returns the size of a stored journal with its tail files."""
    sizes = (run / _TAILS / name).sizes()
    ends = [int(offset) + (size or 0) for offset, size in sizes.items() if offset.isdigit()]
    return max([run.sizes().get(name) or 0, *ends])


class JournalUploader:
    """Uploads one local journal, and remembers how much of it the store has."""

    def __init__(self, file: Path) -> None:
        self._file = file
        # The stored size without and with the tail files. Both are 0 until this job uploads or notes one.
        self._whole = self._stored = 0
        self._tails = 0

    def note_stored_whole(self, size: int) -> None:
        self._whole = self._stored = size

    def upload(self, run: Location, whole: bool) -> None:
        """Uploads the new lines as a tail file, or the whole journal if `whole` is set.

        The journal also goes whole if it is small, has too many tails, or has doubled since it last went whole. The
        doubling keeps the total traffic in proportion to its size.
        """
        name = self._file.name
        size = self._file.stat().st_size if self._file.exists() else 0
        if not size or size == (self._whole if whole else self._stored):
            return
        if size <= _SMALL_BYTES or size > 2 * self._whole or self._tails >= _MAX_TAILS:
            whole = True
        with self._file.open("rb") as file:
            start = file.seek(0 if whole else self._stored)
            content = file.read(size - start)
        # Leave out a partial last line, which the journal's next write would truncate.
        content = content[: content.rfind(b"\n") + 1]
        if whole:
            (run / name).write([content])
            self._whole = self._stored = len(content)
            self._tails = 0
            if size > _SMALL_BYTES:
                for _, tail in _tails(run, name):
                    tail.delete()
        else:
            (run / _TAILS / name / f"{start:015d}").write([content])
            self._stored = start + len(content)
            self._tails += 1


def _tails(run: Location, name: str) -> list[tuple[int, Location]]:
    folder = run / _TAILS / name
    return [(int(offset), folder / offset) for offset in sorted(folder.sizes()) if offset.isdigit()]
