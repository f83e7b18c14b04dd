"""The training loop, with its validations and checkpoints."""

import logging
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from largerecon.engine.progress import show_progress
from largerecon.errors import InputError
from largerecon.jobs.correct import correct
from largerecon.networks.card import Card
from largerecon.networks.modelfile import Model, read_tensors, save_model
from largerecon.networks.parameters import RunParameters
from largerecon.stats import compare
from largerecon.training.evaluation import DEFAULT_BINS, Evaluator, summarize_scores
from largerecon.training.optimizer import Trainer
from largerecon.training.prefetch import stream_step_samples
from largerecon.training.samples import Sampler
from largerecon.training.validity import compute_valid_ranges

logger = logging.getLogger(__name__)
CHECKPOINT_SECONDS = 60


@dataclass
class Progress:
    """What a checkpoint holds besides its tensors, under these keys."""

    fingerprint: str
    seen: dict[str, list[float]] = field(default_factory=dict)  # the range of each parameter that has been sampled
    history: list[dict[str, float]] = field(default_factory=list)
    seconds: float = 0.0

    def record_step(self, run: RunParameters, seconds: float) -> None:
        self.seconds += seconds
        for name, value in {"bias": run.bias, "density": run.density}.items():
            low, high = self.seen.get(name, (value, value))
            self.seen[name] = [min(low, value), max(high, value)]


def resume_training(trainer: Trainer, checkpoint: Path, fingerprint: str, overwrite: bool) -> Progress:
    """Restore the trainer from a checkpoint that has this fingerprint, or else start from the first step."""
    try:
        saved = Progress(**read_tensors(checkpoint)[1]["notes"])
    except InputError:  # there is none, or it is damaged
        return Progress(fingerprint)
    if saved.fingerprint == fingerprint:
        trainer.restore_checkpoint(checkpoint)
        return saved
    if not overwrite:
        raise InputError(f"{checkpoint} is of another training run: finish that, or set overwrite=True (--overwrite)")
    return Progress(fingerprint)


@dataclass(frozen=True)
class TrainingLoop:
    """`card` has the entries that are known before training."""

    trainer: Trainer
    sampler: Sampler
    validation_indices: Sequence[int]
    card: Card
    progress: Progress

    def run(self, validation_count: int, checkpoint: Path, worker_count: int) -> Model:
        """Take the remaining steps. Returns the final model, whose file is in the scratch directory."""
        trainer, checkpoint_time = self.trainer, time.monotonic()
        steps = range(trainer.completed_steps, trainer.step_count)
        with (
            show_progress("train", steps.stop, steps.start) as update_progress,
            closing(stream_step_samples(self.sampler, steps, worker_count)) as samples,
        ):
            for sample in samples:
                start_time = time.monotonic()
                trainer.run_step(sample)
                self.progress.record_step(sample.run, time.monotonic() - start_time)
                update_progress()
                is_last = trainer.completed_steps == steps.stop
                is_validation_due = (trainer.completed_steps * validation_count) % steps.stop < validation_count
                if is_validation_due and not is_last:
                    self._validate_model()
                if is_last or time.monotonic() - checkpoint_time > CHECKPOINT_SECONDS:
                    trainer.save_checkpoint(checkpoint, asdict(self.progress))
                    checkpoint_time = time.monotonic()
        return self._validate_model()

    def _validate_model(self) -> Model:
        """Score the network on the validation pairs, and save it with those scores in its card."""
        sampler, network, step = self.sampler, self.trainer.network, self.trainer.completed_steps
        path = sampler.scratch / "model.safetensors"
        unconstrained_model = save_model(path, network, {**self.card, "valid": {}})
        evaluator = Evaluator(
            partial(correct, model=unconstrained_model, device=str(self.trainer.device), allow_mismatch=True),
            partial(compare, **DEFAULT_BINS),
            network.recipe.validation_draws,
            sampler.engine,
            sampler.scratch,
        )
        rows: list[dict[str, Any]] = []
        for setting in sampler.coverage.list_validation_settings():
            pairs = (sampler.pairs[index] for index in self.validation_indices)
            rows.append(summarize_scores(setting, evaluator.score_pairs(pairs, setting)))
            correlations = " ".join(f"{r:.3f}" for r in rows[-1]["r"][1])
            logger.info("step %d, %s: r at k = 0.05, 0.1, ..., 0.5: %s", step, setting, correlations)
        progress = self.progress
        progress.history.append({"step": step, "seconds": round(progress.seconds, 1), "r(0.3)": rows[0]["r(0.3)"][1]})
        valid = compute_valid_ranges(sampler, progress.seen)
        return save_model(path, network, {**self.card, "valid": valid, "validation": rows, "history": progress.history})
