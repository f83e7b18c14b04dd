"""The manual is true: each page's examples run in order, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from astropy.table import Table
from formats import format_files

import largerecon as lr
from largerecon.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# Only values change, so a wrong name stays wrong. Simulations keep their cell and their particle mass.
SIZE_REDUCTIONS = {
    r"(boxsize[ =])250\b": r"\g<1>125",
    r"(nparticles[ =])160\b": r"\g<1>80",
    r"(nmesh[ =])(64|256|512)\b": r"\g<1>32",
    r"(--seeds )\d+-\d\d+": r"\g<1>1-2",
    r"(--steps )\d+": r"\g<1>2",
    # Files that a page assumes hold the packaged box.
    r"(boxsize[ =])(500|1000|2000)\b": r"\g<1>250",
    r"largerecon \w+ groups_003/.*": r"\g<0> --boxsize 250",
    r'"groups_003/"': r"\g<0>, boxsize=250",
}


def run_line(line):
    tokens = shlex.split(line, comments=True)
    if not tokens or tokens[0] in ("make", "pip"):
        return
    assert tokens[0] == "largerecon", f"cannot run: {line}"
    arguments = []
    for token in tokens[1:]:
        arguments += (sorted(map(str, Path().glob(token))) if "*" in token else []) or [token]
    try:
        status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    assert status == 0, f"failed: {line}"


def run_examples(text, variables, name="page"):
    for pattern, replacement in SIZE_REDUCTIONS.items():
        text = re.sub(pattern, replacement, text)
    for block in FENCE.finditer(text):
        language, code = block.groups()
        assert language in ("sh", "python", "text", ""), f"a block of {language} would not be run"
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                run_line(line)
        elif language == "python" and "IterativeFFTReconstruction" not in code:  # pyrecon's own scripts
            padding = "\n" * text.count("\n", 0, block.start(2))  # so that a traceback shows the page's line
            exec(compile(padding + code, name, "exec"), variables)


def write_initial_particles(directory, truth, boxsize):
    """A lattice at z = 127, with the Zel'dovich displacements of a field at z = 0.5."""
    n, cosmology = len(truth), lr.Cosmology()
    k = np.array(np.meshgrid(*3 * [2 * np.pi * np.fft.fftfreq(n, boxsize / n)], indexing="ij"))
    modes = np.fft.fftn(truth.values) * cosmology.growth(127) / cosmology.growth(0.5)
    shift = np.fft.ifftn(1j * k * modes / np.maximum((k**2).sum(0), 1e-9), axes=(1, 2, 3)).real
    position = (np.indices(truth.shape) * boxsize / n + shift).reshape(3, -1).T % boxsize
    particles = {"position": position, "velocity": 0 * position, "id": 1 + np.arange(n**3)}
    directory.mkdir()
    format_files.write_gadget_binary(directory / "ics", particles, splits=[1000], z=127, box=boxsize)


def write_box_inputs(halos, truth):
    columns = {name: getattr(halos, name) for name in ("position", "velocity", "mass")}
    frame = pd.DataFrame(format_files.split_vectors(columns))
    renamed = frame.rename(columns={"x": "px", "y": "py", "z": "pz", "mass": "M200c"})
    format_files.write_quijote(Path(), columns, splits=[1000])
    write_initial_particles(Path("ICs"), truth, halos.boxsize[0])
    np.save("delta.npy", truth.values)
    for name, rows in {"mock": frame, "part0": frame[:1000], "part1": frame[1000:]}.items():
        Table.from_pandas(rows).write(f"{name}.fits")
    frame.to_parquet("halos.parquet")
    renamed.to_csv("halos.csv", index=False)
    np.savetxt("halos.txt", frame[["mass", "x", "y", "z"]])
    with h5py.File("halos.h5", "w") as file:
        file.update(dict(renamed.items()))
        file.attrs["boxsize"] = halos.boxsize[0]
    return {"dataframe": frame}


def write_survey_inputs():
    """A patch of about 100 Mpc/h a side, for which a preset's own cell gives a small mesh."""
    names = [f"LRG_NGC{part}.fits" for part in ("_clustering.dat", "_0_clustering.ran", "_1_clustering.ran")]
    for seed, (name, count) in enumerate(zip(names, (1000, 5000, 5000), strict=True)):
        table = Table(format_files.create_sky_table(count, seed, zrange=(0.5, 0.54)))
        table["RA"], table["DEC"] = (table["RA"] + 10) % 360 / 6, table["DEC"] / 5
        table.write(name)
    data, randoms, _ = lr.read_survey(names[0], names[1:], preset="desi-lrg")
    paths = {"data_path": names[0], "randoms_paths": names[1:]}
    return paths | {"random_position": randoms.position, "random_weight": randoms.weight}, data


@parametrize_pages
def test_examples_run(page, halos, truth, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    text = page.read_text(encoding="utf-8")
    if page.name == "catalogues.md":
        run_examples(text, write_box_inputs(halos, truth), str(page))
    elif page.name in ("bao.md", "surveys.md"):
        run_examples(text, write_survey_inputs()[0], str(page))
    elif page.name == "pyrecon.md":  # its two halves give the same names to a box's arrays and to a survey's
        box, survey = text.split("## A survey")
        write_box_inputs(halos, truth)
        arrays = {"position": halos.position, "weight": halos.mass, "random_position": halos.position[::-1]}
        run_examples(box, arrays, str(page))
        variables, data = write_survey_inputs()
        arrays |= variables | {"position": data.position, "weight": data.weight}
        run_examples("\n" * box.count("\n") + survey, arrays, str(page))
    else:
        run_examples(text, {}, str(page))
    plt.close("all")
    assert text.count("```") == 2 * len(FENCE.findall(text)), "a block was not recognised"


@pytest.mark.parametrize(
    ("language", "code", "error"),
    [
        ("sh", "largerecon simulate a.zarr --boxsize 250 --particles 160 --seed 1", AssertionError),
        ("sh", "largerecon info \\\n    absent_*.zarr", AssertionError),
        ("sh", "largerecom info halos", AssertionError),
        ("bash", "largerecon info halos", AssertionError),
        ("python", "import largerecon as lr\nlr.simulation(boxsize=250)", AttributeError),
        ("python", "import largerecon as lr\nlr.simulate(boxsize=250, particles=160, seed=1)", TypeError),
    ],
)
def test_a_wrong_example_fails(language, code, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error):
        run_examples(f"Text\n\n```{language}\n{code}\n```\n", {})


def read_prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def find_broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(link)
    return broken


def list_anchors(page):
    """The names that GitHub gives to headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@parametrize_pages
def test_links_resolve(page):
    assert find_broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("## It's `x`\n[a](#its-x) [b](a.md#its-x) [c](https://a.example) [d](a.md#y) ![e](e.png)")
    assert find_broken_links(page) == ["a.md#y", "e.png"]
