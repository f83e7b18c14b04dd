"""The same jobs done by baorecon and abacusutils, each in its fastest float32 form."""

import logging
import os

import numpy as np

os.environ |= {"BAORECON_FFT": "pyfftw", "BAORECON_FFT_PLAN": "measure"}
logging.disable(logging.INFO)

from abacusnbody.analysis.power_spectrum import calc_pk_from_deltak  # noqa: E402
from baorecon import BAOReconstructor, Mesh  # noqa: E402
from baorecon.field_ops import smoothed_field  # noqa: E402
from baorecon.mas import assign  # noqa: E402
from baorecon.mesh.los import FixedAxisLOS  # noqa: E402
from baorecon.solvers.fft import FFTSolverCPU  # noqa: E402
from scipy.fft import rfftn  # noqa: E402


class Box:
    """baorecon's parts, since its own driver would also paint randoms, which a box's solve does not need."""

    def __init__(self, position, nmesh, boxsize, bias, f):
        self.mesh, self.f, self.bias, self.boxsize = (
            Mesh(nmesh, boxsize, [boxsize / 2] * 3),
            f,
            bias,
            np.float32(boxsize),
        )
        delta = smoothed_field(self.compute_contrast(position), self.mesh, 10.0)
        self.solver = FFTSolverCPU(
            delta, self.mesh, los=FixedAxisLOS(2), f=f, bias=bias, RSDspace="RedshiftSpace", n_iterations=3, pbc=True
        )

    def compute_contrast(self, position):
        delta = assign(position, None, self.mesh, pbc=True)
        delta *= np.float32(delta.size / len(position))
        delta -= 1
        return delta

    def compute_shifts(self, position):
        shifts = self.solver.read_displacement_at(position, mas="CIC")
        shifts[:, 2] *= 1 + self.f
        return shifts

    def compute_field(self, position, randoms):
        uniform = np.random.default_rng(0).random((randoms * len(position), 3), np.float32) * self.boxsize
        data, uniform = (
            self.compute_contrast((x - self.compute_shifts(x)) % self.boxsize) for x in (position, uniform)
        )
        return (data - uniform) / np.float32(self.bias)


def compute_survey_shifts(data, randoms, nmesh, boxsize, centre, bias, f):
    options = {"nmesh": nmesh, "boxsize": boxsize, "boxcentre": centre, "R_sm": 10.0, "solver_type": "ifft"}
    moved = BAOReconstructor(data, randoms, bias=bias, f=f, **options).run_reconstruction()
    return data - moved[0], randoms - moved[1]


def compute_spectra(a, b, boxsize, edges, nmu):
    """Both auto spectra and the cross spectrum in bins of k and μ."""
    a, b = (rfftn(field, workers=-1, norm="forward") for field in (a, b))
    mu = np.linspace(0, 1, nmu + 1)
    return [
        calc_pk_from_deltak(x, boxsize, edges, mu, field2_fft=y)["power"] for x, y in ((a, None), (b, None), (a, b))
    ]
