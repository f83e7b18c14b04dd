import numpy as np
import pytest
from format_files import assert_rejected
from hypothesis import given, settings
from hypothesis import strategies as st

import largerecon as lr
from largerecon.formats import text
from largerecon.tables.columns import load_rows

VALUES = np.array([[1.5, 22.25, 3.0, 0.5], [40.125, -0.5, 66.0, 2.0], [7e1, 8.5, 9.75, 1.25]])
CLEAN = "x,y,z,weight\n1.5,22.25,3,0.5\n40.125,-0.5,66,2\n7e1,8.5,9.75,1.25\n"
SPACED = CLEAN.replace(",", " ")
VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": "  " + CLEAN.replace(",", " \t  "),
    "padded": CLEAN.replace(",", " , "),
    "commented header": "# " + CLEAN,
    "commented header among comments": "# Made by our code\n#"
    + SPACED.replace("\n", "\n# positions in Mpc per h\n", 1),
    "header separated in its own way": "# columns: " + CLEAN.replace(",", " ", 3),
    "title": "Halos of run 3, box 100, at 0.5\n\n" + CLEAN,
    "title with numbers": "Run 3 box 100 z 0.5\n" + SPACED,
    "title from a spreadsheet": "My halos,,,\n,,,\n" + CLEAN,
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "upper case": CLEAN.upper(),
    "quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "no last newline": CLEAN.strip(),
    "units in the header": SPACED.replace("x y z", "x [Mpc/h] y [Mpc/h] z (Mpc/h)"),
    "a row of units": CLEAN.replace("\n", "\nMpc/h,Mpc/h,Mpc/h,-\n", 1),
    "a column of text": "name," + CLEAN.replace("\n", '\n"né, #1",', 3),
    "Unicode minus": CLEAN.replace("-", "−"),
    "decimal commas beside an exponent": CLEAN.replace(",", ";").replace(".", ",").replace("7e1", "0.7e+2"),
    "header repeated": CLEAN.replace("2\n", "2\nx,y,z,weight\n"),
}


def write_text(tmp_path, content):
    (path := tmp_path / "a.txt").write_bytes(content.encode())
    return path


def stack_columns(catalog):
    return np.column_stack([np.asarray(catalog.position), np.asarray(catalog.weight)])


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_in_any_dialect_gives_the_clean_result(tmp_path, name):
    np.testing.assert_array_equal(
        stack_columns(lr.read_catalog(write_text(tmp_path, VARIANTS[name]), boxsize=100)), VALUES
    )


@pytest.mark.parametrize(
    ("content", "arguments"),
    [
        (CLEAN[:-12], ["line 4", "2 values", "truncated"]),
        (CLEAN.replace("66", "6,6"), ["line 3", "5 values"]),
        (CLEAN.replace("40.125", "#N/A"), ["line 3", "#N/A"]),
        (CLEAN.replace("66", ""), ["line 3", "column z"]),
        (CLEAN.replace("8.5", "n/a"), ["line 4", "'n/a'", "column y"]),
        (CLEAN.replace("1.5,22.25", "1.5"), ["line 2"]),
        (CLEAN.replace("1.5,22.25", "?,?"), ["line 2"]),
        (CLEAN.replace("1.5,22.25,3,0.5", "NA,NA,NA,NA"), ["NA"]),
        (CLEAN.replace(",", ";").replace("8.5", "8,5"), ["line 4", "'8,5'"]),
        (CLEAN.replace("weight", "x"), ["ambiguous"]),
        (CLEAN.replace("x,y,z,weight\n", ""), ["no header"]),
        ("1 2\n4 5 6\n7 8 9\n", ["line 1"]),
        ("x,y,z\n", ["no rows"]),
        ("x" * 100_000, ["unknown format"]),
    ],
    ids=lambda value: "" if isinstance(value, str) else value[0],
)
def test_an_invalid_row_is_named_and_never_skipped(tmp_path, content, arguments):
    assert_rejected(write_text(tmp_path, content), *arguments, boxsize=100)


NAMED = "name," + CLEAN.replace("\n", "\nhalo,", 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (NAMED.replace("halo,1.5", '"two\nlines",1.5'), "line break"),
        (NAMED.replace("halo,7e1", '"two\nlines",7e1'), "line break"),
        (NAMED + "Total,111.625,30.25,78.75,3.75\n", "line 5 is a total row"),
        (CLEAN + "Total,,,3.75\n", "line 5 is a total row"),
        (CLEAN.replace("66,", ""), "line 3 has 3 values"),
        (CLEAN + "Made by our code\n", "line 5 has 1 values"),
        (CLEAN.replace("66", '"1,066.5"'), "thousands separator"),
        (CLEAN.replace(",", ";").replace("8.5", "8,5"), "decimal mark"),
    ],
)
def test_an_intact_file_is_not_reported_as_damaged(tmp_path, content, cause):
    with pytest.raises(lr.InputError, match=cause) as caught:
        lr.read_catalog(write_text(tmp_path, content), boxsize=100)
    assert "truncated" not in str(caught.value) and "damaged" not in str(caught.value)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    seed=st.integers(0, 99),
    delimiter=st.sampled_from([",", ";", "\t", " ", "   ", ", "]),
    newline=st.sampled_from(["\n", "\r\n"]),
    start=st.sampled_from(["", "\ufeff", "#", "A title\n", "\ufeff# é\n\n# "]),
    block=st.integers(20, 400),
)
def test_any_mix_of_dialects_in_blocks_of_any_size(tmp_path_factory, seed, delimiter, newline, start, block):
    rng = np.random.default_rng(seed)
    values, order = rng.random((30, 4)) * 100, rng.permutation(4)
    lines = [delimiter.join(np.array(["X", "Y", "Z", "Weight"])[order])]
    for row in values[:, order].tolist():
        lines += [delimiter.join(map(repr, row)), *["", "# é"][: rng.integers(3)]]
    path = write_text(tmp_path_factory.getbasetemp(), (start + "\n".join(lines)).replace("\n", newline))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_CHARACTERS", block)
        catalog = lr.read_catalog(path, boxsize=100, stream=True)
        np.testing.assert_array_equal(stack_columns(catalog), values)
        np.testing.assert_array_equal(load_rows(catalog.weight, slice(11, 23)), values[11:23, 3])
