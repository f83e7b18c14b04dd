"""Model files: safetensors, which cannot run code, with the network and the card as JSON in the header."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from largerecon.engine.store.checksums import compute_checksum
from largerecon.engine.store.files import replace_file
from largerecon.errors import InputError, resolve_path
from largerecon.networks.base import Network, build_network
from largerecon.networks.card import find_mismatches, format_card
from largerecon.networks.parameters import RunParameters
from largerecon.networks.weights import GENERAL_MODELS, NAMES, SHIPPED

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Model:
    """A trained model. It holds no weights, so a task can be pickled with it: each process loads them once."""

    name: str  # of a shipped model, which each worker finds in its own installation, or an absolute path
    digest: str
    config: dict[str, Any]
    card: dict[str, Any]

    def network(self, device: str = "cpu") -> Network:
        """The cached network, in evaluation mode."""
        return _load_network(self.name, self.digest, device)

    def __repr__(self) -> str:
        parameter_count = sum(parameter.numel() for parameter in self.network().parameters())
        title = f"model {self.name}: {self.config['kind']} network, {parameter_count:,} parameters"
        return f"{title}\n{format_card(self.card)}"


def _compute_checksum(tensors: dict[str, torch.Tensor]) -> str:
    buffers = (tensors[name].reshape(-1).view(torch.uint8).numpy() for name in sorted(tensors))
    return compute_checksum(*buffers).hex()


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], header: dict[str, Any]) -> None:
    """Write atomically."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps({"format_version": FORMAT_VERSION} | header | {"crc32c": _compute_checksum(tensors)})
    with replace_file(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, {"largerecon": text}))


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["largerecon"])
            version = header["format_version"]
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is not a largerecon model file: {error}") from error
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}: upgrade")
    if "crc32c" in header and header["crc32c"] != _compute_checksum(tensors):  # files of release 0.1.0 have none
        raise InputError(f"{path} is damaged, and its weights fail their checksum: restore it, or train it again")
    return tensors, header


def is_foreign_model(path: Path) -> bool:
    """Whether this is a valid safetensors file that largerecon did not write."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "largerecon" not in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def save_model(path: Path, network: Network, card: dict[str, Any]) -> Model:
    write_tensors(path, network.state_dict(), {"network": network.config, "card": card})
    return load_model(path)


def _find_model_file(name: str) -> Path:
    path = SHIPPED / f"{name}.safetensors" if name in NAMES else Path(name)
    if not path.is_file():
        raise InputError(f"no model at {name}: give a model file, or one of {', '.join(NAMES)}")
    return path


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@lru_cache(maxsize=4)
def _read_model_file(name: str, digest: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    if _compute_digest(path := _find_model_file(name)) != digest:
        raise InputError(f"{path} has changed since this job loaded the model")
    return read_tensors(path)


@lru_cache(maxsize=4)
def _load_network(name: str, digest: str, device: str) -> Network:
    tensors, header = _read_model_file(name, digest)
    with torch.device("meta"):  # so that a wrong size in the header allocates nothing
        network = build_network(**header["network"])
    network.load_state_dict({key: tensor.float() for key, tensor in tensors.items()}, assign=True)
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise InputError(f"{name} has weights that are NaN or infinite")
    return network.to(device).eval().requires_grad_(False)


def load_model(model: "str | os.PathLike | Model") -> Model:
    """A shipped model (such as "halos" or "galaxies-general") or a model file. Print it to see its card."""
    if isinstance(model, Model):
        return model
    name = model if isinstance(model, str) and model in NAMES else str(resolve_path(model))
    digest = _compute_digest(_find_model_file(name))
    _, header = _read_model_file(name, digest)
    try:
        result = Model(name, digest, header["network"], header["card"])
        repr(result)  # builds the network and reads the whole card
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{name} is damaged: {' '.join(str(error).split())[:200]}") from error
    return result


def load_general_model(model: "str | os.PathLike | Model") -> Model:
    """`load_model`, with a tracer's name standing for its general model."""
    return load_model(GENERAL_MODELS.get(model, model) if isinstance(model, str) else model)


def select_model(model: "str | os.PathLike | Model", run: RunParameters) -> Model:
    """For a tracer's name, its specialised model where that fits the run, and otherwise its general one."""
    specialised = load_model(model)
    # A specialised model's amplitude is that of its own redshift, which the catalogue or else f must confirm.
    has_redshift = run.redshift is not None or run.f > 0
    is_valid = run.is_axis_aligned_box and has_redshift and not find_mismatches(specialised.card, run)
    return specialised if is_valid else load_general_model(model)
