"""One reconstruction: the method on particular catalogues, as a plan or as a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from largerecon.catalog import Catalog
from largerecon.catalog.particles import Lattice, SortedParticles, UniformRandoms, sort_catalog
from largerecon.checks.override import refuse_mismatches, refuse_overridden_result
from largerecon.engine import Engine, Plan
from largerecon.engine.computation import Computation, plan_computation
from largerecon.engine.field import Field
from largerecon.engine.store import Array, Output, Workspace, build_variable_attrs, compute_fingerprint
from largerecon.engine.store.datasets import SHOT_NOISE_REFERENCE
from largerecon.footprint import SurveyFields, SurveyProfile, compute_survey_fields
from largerecon.geometry import Geometry, Selection, SurveySelection, UniformSelection
from largerecon.grid import Shape
from largerecon.jobs.settings import Settings, Summarize
from largerecon.jobs.validation import find_mask_mismatches, find_mismatches
from largerecon.reconstruction import compute_shifted_contrast, reconstruct_standard, solve_displacement
from largerecon.stats.multipoles.redshifts import Fiducial

VARIABLES: dict[str, Shape] = {"delta_g": (), "displacement": (3,), "delta_rec": ()}


@dataclass(frozen=True)
class Job:
    """It stops at the variable `until`. `channels` are the catalogue with other weights, by the variable of each."""

    catalog: Catalog
    channels: Mapping[str, Catalog]
    summarize: Summarize
    settings: Settings
    engine: Engine
    chunks: Shape
    is_stored: bool
    until: str
    allow_mismatch: bool

    @property
    def catalogs(self) -> tuple[Catalog, ...]:
        """The data and, in a survey, the randoms."""
        return (self.catalog, self.settings.survey.randoms) if self.settings.survey else (self.catalog,)

    @property
    def variables(self) -> dict[str, Shape]:
        """The leading shape of each result."""
        if self.until != "delta_rec":
            return {self.until: VARIABLES[self.until]}
        survey_variables = SurveyFields._fields if self.settings.survey else ()
        return VARIABLES | dict.fromkeys([*self.channels, *survey_variables], ())

    @cached_property
    def survey_profile(self) -> SurveyProfile | None:
        """Only a whole reconstruction of a survey needs it."""
        if self.settings.survey is None or self.until != "delta_rec":
            return None
        return SurveyProfile.estimate(*map(self.summarize, self.catalogs))

    @property
    def attrs(self) -> dict[str, Any]:
        attrs = self.settings.build_attrs(self.catalog, self.summarize(self.catalog))
        if profile := self.survey_profile:
            attrs |= {"density": profile.median_density, "randoms_per_tracer": profile.randoms_per_tracer}
            attrs |= Fiducial.from_catalog(self.catalog).attrs
        return attrs

    @property
    def resident_bytes(self) -> int:
        """Of the catalogues that each process holds."""
        catalogs = (*self.catalogs, *self.channels.values())
        return sum(catalog.resident_bytes for catalog in catalogs) if self.engine.has_callers_arrays else 0

    def plan(self) -> Plan:
        engine, method = self.engine.reserve_memory(self.resident_bytes), partial(self._compute, overridden={})
        return plan_computation(
            method, engine, self.settings.grid, self.chunks, is_stored=self.is_stored, outputs=self.variables
        )

    def run(self, workspace: Workspace, outputs: dict[str, Array]) -> dict[str, Any]:
        """Fill the outputs. Returns the attributes that are known only then."""
        engine, attrs = self.engine.reserve_memory(self.resident_bytes), dict[str, Any]()
        fields = self._compute(Computation(engine, workspace, self.settings.grid, self.chunks, outputs), attrs)
        for name, field in fields.items():
            if shot_noise := build_variable_attrs(name, self.attrs).get("shot_noise"):
                attrs[name] = {SHOT_NOISE_REFERENCE: [shot_noise, field.mean_square]}
        return attrs

    def compute_digest(self) -> str:
        """A fingerprint of everything that decides the values."""
        digests = [self.summarize(catalog).digest for catalog in (*self.catalogs, *self.channels.values())]
        return compute_fingerprint(self.attrs, digests, self.variables, self.chunks)

    def build_output(self, scratch_bytes: int) -> Output:
        """What the job writes. Raises `InputError` if its inputs contradict each other."""
        settings = self.settings
        mismatches = find_mismatches(settings, self.catalogs, list(map(self.summarize, self.catalogs)))
        attrs = self.attrs | self.engine.run_on_root(lambda: refuse_mismatches(mismatches, self.allow_mismatch))
        if settings.survey and settings.survey.fills_box:
            attrs["periodic"] = 1
        check = partial(refuse_overridden_result, allow_mismatch=self.allow_mismatch)
        digest = self.compute_digest()
        return Output(
            settings.grid, self.chunks, self.variables, attrs, digest, scratch=scratch_bytes, check_attrs=check
        )

    def _compute(self, computation: Computation, overridden: dict[str, str]) -> dict[str, Field]:
        """The job's variables. `overridden` gains the record of any check that `allow_mismatch` overrides."""
        parameters, data = self.settings.parameters, self._sort(computation, "tracers", self.catalog)
        geometry = Geometry(self._make_selection(computation, overridden), self.settings.line_of_sight)
        if self.until == "delta_g":
            return {"delta_g": geometry.selection.compute_contrasts(data, parameters, scale=1.0).raw}
        if self.until == "displacement":
            computation.share_memory("delta_g", "displacement")
            return {"displacement": solve_displacement(data, geometry, parameters).displacement}
        fields = reconstruct_standard(data, geometry, parameters)._asdict()
        for name, catalog in self.channels.items():
            particles = self._sort(computation, f"{name} tracers", catalog)
            fields[name] = compute_shifted_contrast(name, particles, fields["displacement"], geometry, parameters)
        if isinstance(geometry.selection, SurveySelection) and (profile := self.survey_profile):
            fields |= compute_survey_fields(geometry.selection, profile, parameters)._asdict()
        return fields

    def _sort(self, computation: Computation, name: str, catalog: Catalog) -> SortedParticles:
        return sort_catalog(computation, name, catalog, lambda: self.summarize(catalog).mean_weight)

    def _make_selection(self, computation: Computation, overridden: dict[str, str]) -> Selection:
        settings, survey = self.settings, self.settings.survey
        if survey is None:
            if isinstance(settings.box_randoms, str):
                return UniformSelection(computation, Lattice(settings.grid))
            expected_count = settings.box_randoms * len(self.catalog)
            return UniformSelection(computation, UniformRandoms(settings.grid, expected_count, settings.seed))

        def check_mask(masked_data: float, masked_randoms: float) -> None:
            mismatches = find_mask_mismatches(survey, self.summarize(self.catalog), masked_data, masked_randoms)
            overridden.update(refuse_mismatches(mismatches, self.allow_mismatch))

        randoms = self._sort(computation, "randoms", survey.randoms)
        return SurveySelection.from_randoms(computation, randoms, settings.parameters, survey.ran_min, check_mask)
