"""Write the test scores into the specialised models' cards: cards.py OUT, with the OUT of reproduce.py."""

import itertools
import sys
from pathlib import Path

from study import DENSITIES, FULL, SPACES, TRACERS, Study, pool_mu_bins

import largerecon as lr
from largerecon.networks.modelfile import save_model
from largerecon.networks.weights import SHIPPED
from largerecon.training.evaluation import summarize_scores

study = Study(Path(sys.argv[1]), FULL)
for tracer in TRACERS:
    rows, model = [], lr.load_model(tracer)
    for density, space in itertools.product(DENSITIES, SPACES):
        result = study.evaluate(tracer, density, space)
        scores = {method: list(map(pool_mu_bins, result.list_boxes(method))) for method in ("standard", "corrected")}
        rows.append(summarize_scores(lr.Setting(tracer, density, space), scores))
    save_model(SHIPPED / f"{tracer}.safetensors", model.network(), model.card | {"test": rows})
