"""The multipoles in a node of an lsstypes file."""

import numpy as np
from numpy.polynomial import legendre

from largerecon.engine.store.datasets import to_builtin_attrs
from largerecon.errors import InputError
from largerecon.stats.exchange.hdf5_tree import Node, list_branches
from largerecon.stats.exchange.poles import Pole, Poles
from largerecon.stats.multipoles.measurement import STATISTICS

# lsstypes has attributes of its own, some under names that a measurement uses for other things.
KEPT_ATTRS = ("field", "model", "convention", "smoothing_radius", "f", "bias", "redshift", "nyquist", "allow_mismatch")


def parse_poles(tree: Node) -> Poles:
    """From multipoles, from pair counts in s and μ, or from a tree whose only branch is one of those."""
    if "labels_values" not in tree:
        raise InputError(f"holds a {tree['name']}, not multipoles")
    branches, labels = list_branches(tree), np.ravel(tree["labels_names"]).tolist()
    if labels == ["count_names"]:
        return _project_counts(branches)
    if labels != ["ells"]:
        if len(branches) > 1:
            raise InputError(f"holds several observables ({', '.join(branches)}): save one with lsstypes")
        return parse_poles(*branches.values())
    first = next(iter(branches.values()))
    statistic = next((name for name, axis in STATISTICS.items() if list(first["coords_names"]) == [axis]), None)
    if statistic is None:
        raise InputError(f"holds a {tree['name']}, not the multipoles of a two-point statistic")
    stored = to_builtin_attrs(tree["attrs"])
    attrs = {key: value for key, value in stored.items() if key in (*KEPT_ATTRS, "fiducial_distances")}
    if zeff := stored.get("zeff", first["attrs"].get("zeff")):
        attrs["redshift"] = float(zeff)
    if statistic == "power" and (monopole := branches.get("0")):
        attrs["norm"] = float(np.mean(monopole["norm"]))
        attrs["shot_noise"] = float(np.nanmean(np.real(monopole["num_shotnoise"]))) / attrs["norm"]
    return Poles(
        statistic, {int(ell): _parse_pole(leaf, STATISTICS[statistic]) for ell, leaf in branches.items()}, attrs
    )


def _parse_pole(leaf: Node, axis: str) -> Pole:
    low, high = leaf[f"{axis}_edges"].T if f"{axis}_edges" in leaf else (leaf[axis], leaf[axis])
    weights = leaf.get("nmodes", leaf.get("RR0", high**3 - low**3))
    return Pole(low, high, np.real(leaf[axis]), np.real(leaf["value"]), np.real(weights))


def _project_counts(counts: dict[str, Node]) -> Poles:
    """The estimator of Landy and Szalay 1993. After reconstruction, S is the shifted randoms."""
    randoms = "S" if "SS" in counts else "R"
    signs = {"DD": 1, f"D{randoms}": -1, f"{randoms}D": -1, randoms * 2: 1}
    if not {*signs, "RR"} <= set(counts) or list(counts["RR"].get("coords_names", [])) != ["s", "mu"]:
        raise InputError("holds pair counts that are not Landy-Szalay's in s and mu: project them with lsstypes")
    pairs, (low, high), mu_edges = (
        counts["RR"]["normalized_counts"],
        counts["RR"]["s_edges"].T,
        counts["RR"]["mu_edges"],
    )
    xi = sum(sign * counts[name]["normalized_counts"] for name, sign in signs.items()) / np.where(pairs, pairs, np.nan)
    poles = {}
    for ell in (0, 2, 4):
        integrals = np.diff(legendre.Legendre.basis(ell).integ()(mu_edges))[:, 0]
        values = (2 * ell + 1) * xi @ integrals / np.diff(mu_edges).sum()
        poles[ell] = Pole(low, high, counts["RR"]["s"], values, pairs.sum(1))
    return Poles("xi", poles)
