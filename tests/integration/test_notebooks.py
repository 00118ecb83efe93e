"""Runs each notebook in a real kernel, and then checks what it has computed and shown."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.runs import ROOT

pytestmark = pytest.mark.slow
CHECKS = {
    "pretraining": ["result.history['val/loss'].dropna().is_monotonic_decreasing", "result.metrics['val/loss'] < 2.5"],
    "text-to-chat": [
        "annealed.metrics['val/bits_per_byte'] < 3",
        "annealed.history['train/lr'].dropna().iloc[-1] < 0.2 * trunk.history['train/lr'].dropna().iloc[-1]",
        "{question: ask(question) for question in answers} == answers",
    ],
    "segmentation": ["result.metrics['val/miou'] > 0.3", "len(list(artifacts.glob('overlay-*.png'))) == 4"],
    "your-own-task": [
        "result.metrics['val/accuracy'] > 0.85",
        "abs(sharded.metrics['val/loss'] - result.metrics['val/loss']) < 1e-4",
    ],
    "sweep": [
        "list(trials['optimizer.lr']) == [1e-2, 1e-4]",
        "len(client.search_runs([best.info.experiment_id], siblings)) == 2",
    ],
    "recovery": [
        "list(events()['event']).count('resumed') == 2",
        "abs(eventful.metrics['val/loss'] - calm.metrics['val/loss']) < 1e-4",
    ],
}


def test_every_notebook_has_a_check():
    assert {path.stem for path in (ROOT / "notebooks").glob("*.ipynb")} == CHECKS.keys()


@pytest.mark.showcase
@pytest.mark.parametrize("name", CHECKS)
def test_a_notebook_runs(name, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    notebook.cells += [nbformat.v4.new_code_cell(f"assert {check}") for check in CHECKS[name]]
    try:
        NotebookClient(notebook, timeout=800, resources={"metadata": {"path": ROOT / "notebooks"}}).execute()
    finally:
        nbformat.write(notebook, tmp_path / f"{name}.ipynb")
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in data or "data:image/png" in data.get("text/html", "") for data in shown)
