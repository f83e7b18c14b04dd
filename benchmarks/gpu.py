"""The default network on a GPU: from its memory, from store to store, and against the CPU's r(k)."""

import sys
import tempfile
from pathlib import Path

import torch
from common import BOX, CELL, PARAMETERS, make_tiled_positions, report_figure, time_best

import largerecon as lr
from largerecon.networks.parameters import RunParameters
from largerecon.networks.tiling import GPU_TILES

if not torch.cuda.is_available():
    sys.exit("there is no CUDA device")
print(torch.cuda.get_device_name(), "with torch", torch.__version__)

run, truth = lr.reconstruct(lr.read_catalog(BOX).to_redshift_space(), **PARAMETERS), lr.read_linear(BOX)
cpu, gpu = (lr.compare(lr.correct(run, device=d).delta_lin, truth, dk=0.05, kmax=0.5).r for d in ("cpu", "cuda"))
max_difference = float(abs(gpu - cpu).max())
report_figure("r(k), GPU minus CPU", f"{max_difference:.1e}", "0.001", max_difference <= 1e-3)

network, tile = lr.load_model("halos").network("cuda"), GPU_TILES[0]
fields = torch.randn(len(network.inputs), *[tile + 2 * network.radius] * 3, device="cuda")
parameters = RunParameters.from_attrs(run.attrs)
with torch.inference_mode():
    seconds, _ = time_best(lambda: (network(fields, parameters), torch.cuda.synchronize()), 5)
report_figure(
    "from GPU memory", f"{tile**3 / seconds / 1e6:.0f} million voxels a second", "300", tile**3 / seconds >= 3e8
)

with tempfile.TemporaryDirectory() as directory:
    store, nmesh = Path(directory, "run.zarr"), 768
    lr.reconstruct(lr.Catalog(make_tiled_positions(nmesh), nmesh * CELL, redshift=0.5), store=store, **PARAMETERS)
    seconds, _ = time_best(lambda: lr.correct(store, device="cuda", overwrite=True), 1)
report_figure(f"{nmesh}³ from store to store", f"{nmesh**3 / seconds / 1e6:.0f} million voxels a second")
