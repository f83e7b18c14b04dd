"""Describe a store, a model or a catalogue."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from largerecon.cli import inputs
from largerecon.networks.weights import NAMES


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("path", help=f"a store, a catalogue, a model file, or one of {', '.join(NAMES)}")
    inputs.add_reading_options(parser)


def run(args: Namespace) -> None:
    path = Path(args.path).expanduser()
    if args.path in NAMES or path.suffix == ".safetensors":
        from largerecon.networks.modelfile import load_model

        print(load_model(args.path))
    elif (path / "zarr.json").exists():
        _describe_store(path)
    else:
        catalog = inputs.read_catalog_argument(args.path, args)
        print(catalog)
        if catalog.weight is not None:
            print(f"sum of weights: {float(catalog.weight.sum(dtype=float)):.10g}")


def _describe_store(path: Path) -> None:
    from largerecon.engine.store import open_run, read_attrs
    from largerecon.engine.store.work import list_jobs

    attrs = read_attrs(path)
    if not attrs.get("complete"):
        print(f"{path} is unfinished: run the command that began it again")
    else:
        print(f"{path}: a finished {attrs.get('kind')}")
        for name, values in open_run(path).data_vars.items():
            print(f"  {name}: {' × '.join(map(str, values.shape))} {values.dtype}")
        if attrs.get("delta_lin_complete") is False or list_jobs(path, "delta_lin_"):
            print("  delta_lin is unfinished: run the command that began it again")
    for name, value in attrs.items():
        print(f"{name}: {value}")
