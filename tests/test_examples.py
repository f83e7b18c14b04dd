import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest

from largerecon.engine import machine

EXAMPLES = Path(__file__).parents[1] / "examples"
# Replacements in each notebook's source, which make it smaller.
REPLACEMENTS = {
    "1_first_reconstruction": {},
    "2_dask_cluster": {"copies = 8": "copies = 1", "n_workers=2": "n_workers=1"},
    "3_training": {"250, 160, 16, 600": "125, 64, 2, 6"},
    "4_survey_to_bao": {"500, 256, 14, (0.62, 0.84)": "125, 72, 5, (0.5, 0.55)"},
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_notebook_runs_and_draws(name, tmp_path):
    text = (EXAMPLES / f"{name}.ipynb").read_text(encoding="utf-8")
    for old, new in REPLACEMENTS[name].items():
        assert old in text
        text = text.replace(old, new)
    notebook = nbformat.reads(text, 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=240)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


def test_the_papers_experiments_run_in_quick_mode(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "count_cores", lambda: 1)  # more threads only contend on boxes this small
    monkeypatch.syspath_prepend(EXAMPLES / "paper")
    monkeypatch.setattr("sys.argv", ["reproduce.py", str(tmp_path), "--quick"])
    runpy.run_path(str(EXAMPLES / "paper" / "reproduce.py"), run_name="__main__")
    assert len(list(tmp_path.glob("figure*.png"))) == 9
    assert (tmp_path / "results.md").read_text(encoding="utf-8").count("| halos-mass | 0.001 |") == 4
