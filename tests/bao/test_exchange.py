import h5py
import numpy as np
import pytest
from gaussian_runs import make_run

import largerecon as lr
from largerecon.stats.exchange.hdf5_tree import write_node
from largerecon.stats.multipoles.measurement import get_covariance, get_vector

PYPOWER = """\
# autocorr = True
# shotnoise = 2.5e+03
# wnorm = 2.0e-01
# nmodes kmid kavg P0(k) P1(k) P2(k)
0 1.0e-02 nan nan+nanj nan+nanj nan+nanj
6 3.0e-02 3.2e-02 2.0e+04+0.0e+00j 0.0e+00+1.0e+00j -1.0e+03-2.0e-01j
2 5.0e-02 5.1e-02 1.0e+04+0.0e+00j 0.0e+00+1.0e+00j 3.0e+03+0.0e+00j
"""
PYCORR = """\
# mode = smu
# smid savg corr0(s) corr2(s) std0(s) std2(s)
5.2e+01 5.21e+01 2.0e-02 -1.0e-02 1.0e-03 2.0e-03
5.6e+01 5.61e+01 1.5e-02 -2.0e-02 1.0e-03 2.0e-03
"""


@pytest.fixture(scope="module", params=["power", "xi"])
def measurement(request):
    return lr.measure_multipoles(make_run(0, 48, 6.0, is_survey=True).delta_rec, request.param)


def test_a_likelihood_gives_the_same_fit(measurement, tmp_path):
    lr.write_multipoles(measurement, tmp_path / "a.h5")
    fits = [lr.fit_bao(item) for item in (lr.read_multipoles(tmp_path / "a.h5"), measurement)]
    np.testing.assert_allclose(fits[0].observed, fits[1].observed)
    np.testing.assert_allclose(fits[0].value[:2], fits[1].value[:2], atol=1e-3)
    assert fits[0].chi2 == pytest.approx(fits[1].chi2, abs=0.05)


def test_separate_files_are_reduced_to_the_bins_that_they_share(tmp_path):
    run, edges = make_run(0), np.arange(0.02, 0.23, 0.02)
    fine, coarse = (lr.measure_multipoles(run.delta_rec, edges=item) for item in (edges, edges[2::2]))
    coarse = lr.add_window_matrix(lr.add_covariance(coarse.sel(ell=[0, 2])))
    for content, item in (("observable", fine), ("window", fine), ("covariance", coarse.assign_attrs(nmocks=500))):
        lr.write_multipoles(item, tmp_path / f"{content}.h5", content)
    result = lr.read_multipoles(
        tmp_path / "observable.h5", window=tmp_path / "window.h5", covariance=tmp_path / "covariance.h5"
    )
    np.testing.assert_allclose(get_vector(result), get_vector(coarse), rtol=1e-5)
    np.testing.assert_allclose(get_covariance(result), get_covariance(coarse))
    np.testing.assert_allclose(result.window_matrix, coarse.window_matrix, atol=1e-8)
    assert result.nmocks == 500
    with pytest.raises(lr.InputError, match="was given as window"):
        lr.read_multipoles(tmp_path / "observable.h5", window=tmp_path / "covariance.h5")


def test_pair_counts_are_projected_with_the_shifted_randoms(tmp_path):
    mu = np.linspace(-1, 1, 201)
    layout = {"coords_names": ["s", "mu"], "s": [55.0], "s_edges": [[50.0, 60.0]], "mu_edges": np.c_[mu[:-1], mu[1:]]}
    xi, ones = 0.1 + 0.3 * ((mu[:-1] + mu[1:]) / 2)[None] ** 2, np.ones((1, 200))
    counts = {"DD": 2 * xi + 5, "DS": 4 * ones, "SD": 4 * ones, "SS": 3 * ones, "RR": 2 * ones}
    tree = {name: layout | {"normalized_counts": values} for name, values in counts.items()}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        write_node(file, tree | {"labels_names": "count_names", "labels_values": list(tree)})
    np.testing.assert_allclose(lr.read_multipoles(tmp_path / "a.h5").xi[0], [0.2, 0.2, 0], atol=1e-4)


@pytest.mark.parametrize(
    "change", [str, str.upper, lambda text: "Title\r\n\r\n" + text.replace(" ", ",").replace("\n", "\r\n\r\n")]
)
def test_pypowers_text(tmp_path, change):
    (tmp_path / "a.txt").write_text(change(PYPOWER))
    result = lr.read_multipoles(tmp_path / "a.txt")
    np.testing.assert_array_equal(result.power, [[np.nan] * 2, [2e4, -1e3], [1e4, 3e3]])
    np.testing.assert_allclose(result.k_low, [0, 0.02, 0.04])
    assert (result.shot_noise, result.norm) == (2500, 0.2)
    np.testing.assert_allclose(lr.read_multipoles(tmp_path / "a.txt", edges=[0, 0.06]).power, [[17_500, 0]], atol=1e-9)


def test_pycorrs_text(tmp_path):
    (tmp_path / "a.txt").write_text(PYCORR)
    result = lr.read_multipoles(tmp_path / "a.txt", covariance=np.eye(4), nmocks=100)
    np.testing.assert_array_equal(get_vector(result), [0.02, 0.015, -0.01, -0.02])
    assert (result.s_high.data.tolist(), result.nmocks) == ([54, 58], 100)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("1 2 3", "no header"), (PYCORR[:-20], "header's 6 columns"), (PYPOWER.replace("5.0e-02", "7e-2"), "unequal")],
)
def test_bad_text_is_refused(tmp_path, text, cause):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(lr.InputError, match=f"a.txt.*{cause}"):
        lr.read_multipoles(tmp_path / "a.txt")


def test_only_an_earlier_output_is_replaced(tmp_path):
    measurement = lr.make_multipoles(xi=[1, 2], ells=0, edges=[1, 2, 3])
    lr.write_multipoles(measurement, tmp_path / "a.h5", "observable")
    with pytest.raises(lr.InputError, match="overwrite"):
        lr.write_multipoles(measurement, tmp_path / "a.h5", "observable")
    lr.write_multipoles(2 * measurement, tmp_path / "a.h5", "observable", overwrite=True)
    assert lr.read_multipoles(tmp_path / "a.h5").xi.data.tolist() == [[2], [4]]
    h5py.File(tmp_path / "b.h5", "w").close()
    with pytest.raises(lr.InputError, match="never replaced"):
        lr.write_multipoles(measurement, tmp_path / "b.h5", "observable", overwrite=True)
