"""A solver's hyperparameters: fixed by the user, inherited from `on`, or cross-validated."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from ovs_jax.adaptation.domain import Domain
from ovs_jax.adaptation.solvers.interface import ClosedForm, SufficientStatistics
from ovs_jax.adaptation.solvers.mada import Mada
from ovs_jax.adaptation.solvers.ridge import Ridge
from ovs_jax.core.errors import UserError, create_unknown_name_error
from ovs_jax.training.closed_form.cross_validation import (
    CrossValidation,
    compute_miou,
    select_best_config,
)
from ovs_jax.training.closed_form.presence_gate import can_gate, is_mostly_positive

METHODS: dict[str, type[ClosedForm]] = {x.name: x for x in (Ridge, Mada)}

_MIN_VALIDATION_IMAGES = 3


def resolve_method(
    name: str | None, settings: Mapping[str, float], on: Domain | None
) -> tuple[type[ClosedForm], dict[str, float]]:
    """Returns the solver class, and the settings that the user fixed in this call or for `on`."""
    report = on.report if on and on.statistics else {}
    name = report.get("method", Ridge.name) if name is None else name
    if name not in METHODS:
        raise create_unknown_name_error("method", name, METHODS)
    method = METHODS[name]
    fixed = method.validate_settings(settings)
    if not report:
        return method, fixed
    stored = {
        key: report["fixed"].get(key, getattr(method, key)) for key in method.accumulated_settings
    }
    stored["method"] = report["method"]
    for key, value in ({"method": name} | fixed).items():
        if stored.get(key, value) != value:
            raise UserError(
                f"The statistics of the `on` domain were accumulated with {key} {stored[key]}, "
                f"not {value}. Omit {key}, or adapt on all images without `on`."
            )
    return method, report["fixed"] | fixed


@dataclasses.dataclass(frozen=True)
class HyperparameterSearch:
    """Selects the settings of `method` that are not in `fixed`."""

    method: type[ClosedForm]
    fixed: Mapping[str, float]
    validation: CrossValidation  # Of the new images.
    on: Domain | None
    statistics: SufficientStatistics  # Of the new images and those of `on`.
    image_count: int  # Likewise.

    def is_scale_fixed(self) -> bool:
        """Whether the user fixed the first setting, which scales the projection."""
        return next(iter(self.method.limits)) in self.fixed

    def limits_false_positives(self) -> bool:
        """Whether the projection is constrained because validation cannot see false positives."""
        return is_mostly_positive(self.statistics, self.image_count) and not self.is_scale_fixed()

    def is_gated(self) -> bool:
        return self.limits_false_positives() and can_gate(self.method, self.statistics)

    def select_hyperparameters(self) -> tuple[ClosedForm | None, dict[str, Any]]:
        """Returns the solver, or None for no projection, and the validation keys of the report."""
        validation, previous_projection = self.validation, self.on.projection if self.on else None
        sample_count = len(validation.get_samples())
        grid = self._list_configs(can_validate=sample_count >= _MIN_VALIDATION_IMAGES)
        configs = list(dict.fromkeys(dataclasses.replace(x, **self.fixed) for x in grid))
        if sample_count < _MIN_VALIDATION_IMAGES:
            return configs[0], {"left_out": 0, "miou_before": None, "miou_after": None}

        baseline, counts = (
            validation.evaluate_projection(None),
            validation.evaluate_configs(configs),
        )
        baseline_miou = float(compute_miou(baseline.sum(axis=0)))
        mious = compute_miou(counts.sum(axis=1))
        margins = [x.get_selection_margin(sample_count, baseline_miou) for x in configs]
        index, is_accepted = select_best_config(
            counts, baseline, margins, self._get_gain_fraction()
        )
        # The default config needs only a positive gain. It replaces a weaker or rejected config.
        default = self._find_default_index(configs, baseline_miou)
        if default is not None and mious[default] > baseline_miou:
            index = max(index, default) if is_accepted else default
            is_accepted = True
        # A positive gain also suffices to keep a projection in a domain that already has one.
        is_accepted |= bool(previous_projection and mious[index] > baseline_miou)
        # Validation cannot reject the only config, or a scale that the user fixed.
        is_accepted |= len(grid) <= 1 or self.is_scale_fixed()

        if previous_projection:
            baseline = validation.evaluate_projection(previous_projection)
        return configs[index] if is_accepted else None, {
            "left_out": sample_count,
            "miou_before": float(compute_miou(baseline.sum(axis=0))),
            "miou_after": float(mious[index]) if is_accepted else baseline_miou,
        }

    def _list_configs(self, *, can_validate: bool) -> list[ClosedForm]:
        """Returns the search grid, weakest first, before `fixed` is applied."""
        if self.on and self.on.projection:
            growth = self.image_count / self.on.report["images"]
            # Settings are inherited unless the new images represent the whole domain.
            if not (can_validate and growth >= 2 and self._covers_previous_classes()):
                return [self.method(**self.on.report["settings"]).scale_config(growth)]
        if not can_validate:
            return [self.method.get_fallback_config(self.image_count)]
        max_scale = (self.method.max_gated_size or 0) if self.is_gated() else np.inf
        return [x for x in self.method.list_candidates(self.image_count) if x.size <= max_scale]

    def _covers_previous_classes(self) -> bool:
        """Whether the new images contain more than half of the classes in the images of `on`."""
        previous = self.validation.previous_statistics
        assert previous is not None
        new_counts = np.sum([x.statistics.class_image_counts for x in self.validation.folds], 0)
        return bool(np.mean(new_counts[:-1][previous.class_image_counts[:-1] > 0] > 0) > 0.5)

    def _get_gain_fraction(self) -> float:
        """Returns the fraction of the best gain at which a weaker config is preferred."""
        if self.limits_false_positives() and not self.is_gated():
            return 1 / 3  # False positives can be neither measured nor gated.
        # A stronger projection would suppress the classes that have no example.
        return 1 if np.all(self.statistics.class_image_counts[:-1]) else 0.9

    def _find_default_index(self, configs: list[ClosedForm], baseline_miou: float) -> int | None:
        """Returns the index of the method's default config, unless false positives rule it out."""
        default = self.method.get_default_config(self.image_count, baseline_miou)
        if default is None or default not in configs or self.limits_false_positives():
            return None
        return configs.index(default)
