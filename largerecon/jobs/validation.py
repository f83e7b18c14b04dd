"""The checks that a reconstruction's parameters and catalogues must pass."""

from collections.abc import Iterator, Sequence

from largerecon.catalog import Catalog
from largerecon.catalog.summary import Summary
from largerecon.checks import catalogs as checks
from largerecon.checks.fkp import find_fkp_mismatches
from largerecon.jobs.settings import Settings, Survey
from largerecon.line_of_sight import FixedLineOfSight
from largerecon.parameters import Parameters

MAX_GROWTH_RATE, MAX_BIAS = 1.5, 30.0
MAX_MASKED_FRACTION = 0.01  # of the data's weight


def _name_catalog(role: str, catalog: Catalog) -> str:
    return f"the {role} in {catalog.attrs['source']}" if "source" in catalog.attrs else f"the {role}"


def _get_weight_columns(catalog: Catalog) -> set[str]:
    transform = None if catalog.weight is None else catalog.files[0].transforms.get("weight")
    return {name.upper() for name in transform.names} if transform else set()


def _find_column_mismatches(
    catalogs: Sequence[Catalog], summaries: Sequence[Summary], names: list[str]
) -> Iterator[str]:
    """An FKP weight in one file alone. In a small survey, cosmic variance could hide it."""
    if not all(catalog.files for catalog in catalogs):
        return
    columns = list(map(_get_weight_columns, catalogs))
    for own, other in ((0, 1), (1, 0)):
        is_other_subset = columns[other] <= columns[own] - {"WEIGHT_FKP"}
        is_other_known = columns[other] or catalogs[other].weight is None
        if "WEIGHT_FKP" in columns[own] and is_other_subset and is_other_known and summaries[own].weighting != "number":
            yield f"{names[own]} have the weight WEIGHT_FKP, and {names[other]} do not: weight both in the same way"


def find_parameter_mismatches(parameters: Parameters) -> Iterator[str]:
    if parameters.f > MAX_GROWTH_RATE:
        yield f"f is {parameters.f:g}, but a growth rate is at most about 1, such as 0.76 at z = 0.5"
    if parameters.bias > MAX_BIAS:
        yield f"bias is {parameters.bias:g}, but a linear bias is of order 1, such as 2 for luminous red galaxies"


def find_mismatches(settings: Settings, catalogs: Sequence[Catalog], summaries: Sequence[Summary]) -> Iterator[str]:
    """The ways in which the inputs contradict each other. `catalogs` are the data and, in a survey, the randoms."""
    parameters, survey, line_of_sight = settings.parameters, settings.survey, settings.line_of_sight
    yield from find_parameter_mismatches(parameters)
    names = list(map(_name_catalog, ("data", "randoms"), catalogs))
    for summary, name in zip(summaries, names, strict=True):
        yield from checks.find_weight_mismatches(summary, name)
    if survey:
        yield from _find_column_mismatches(catalogs, summaries, names)
        yield from find_fkp_mismatches(catalogs, summaries, names)
        periodic_grid = None if catalogs[0].boxsize is None else settings.grid
        yield from checks.find_survey_mismatches(summaries[0], summaries[1], names[1], periodic_grid)
    else:
        yield from checks.find_box_mismatches(summaries[0], names[0], settings.grid)
    if parameters.f > 0 and isinstance(line_of_sight, FixedLineOfSight) and (not survey or survey.fills_box):
        yield from checks.find_axis_mismatches(summaries[0], names[0], line_of_sight.direction)


def find_mask_mismatches(survey: Survey, data: Summary, masked_data: float, masked_randoms: float) -> Iterator[str]:
    """From the fractions of each catalogue that `ran_min` masks. This finds gaps that are too small for a region."""
    tolerance = MAX_MASKED_FRACTION
    if not survey.is_ran_min_given:  # sparse randoms leave gaps by chance, in which randoms lie as often as data
        shot_variance = data.weights.squares / data.weights.total**2
        tolerance += 2 * masked_randoms + 10 * (masked_randoms * shot_variance) ** 0.5 + 10 * shot_variance
    if masked_data > tolerance:
        yield (
            f"{_name_catalog('randoms', survey.randoms)} do not cover the data: {masked_data:.0%} of its weight "
            f"lies where a cell has no more than ran_min={survey.ran_min:g} smoothed randoms. Check that both have "
            "the same footprint, masks and redshift range, or use more randoms"
        )
