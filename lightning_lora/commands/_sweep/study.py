"""A sweep's trials and their scores, as an Optuna study in a file that several workers can share."""

import json
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState, create_trial

from lightning_lora.commands._sweep.grid import Grid
from lightning_lora.commands._sweep.halving import STOPS, Progress

_NAME = "sweep"


class Study:
    """Only one worker at a time may create it, or end its trials."""

    def __init__(self, file: Path, grid: Grid, *, maximize: bool) -> None:
        self._sign = -1 if maximize else 1
        self._storage = JournalStorage(JournalFileBackend(str(file), JournalFileOpenLock(str(file))))
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=_NAME,
            direction="maximize" if maximize else "minimize",
            load_if_exists=True,
        )
        choices: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(list(map(_as_choice, values))) for name, values in grid.values.items()
        }
        for values in grid.trials[len(self._study.trials) :]:
            params = {name: _as_choice(value) for name, value in values.items()}
            self._study.add_trial(create_trial(state=TrialState.RUNNING, params=params, distributions=choices))

    def progress(self) -> list[Progress]:
        return [
            Progress(
                {stop: self._sign * score for stop, score in trial.intermediate_values.items()},
                has_failed=trial.state == TrialState.FAIL,
            )
            for trial in self._study.trials
        ]

    def report(self, number: int, stop: int, score: float) -> None:
        study_id = self._storage.get_study_id_from_name(_NAME)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        optuna.Trial(self._study, trial_id).report(score, stop)

    def fail(self, number: int) -> None:
        self._study.tell(number, state=TrialState.FAIL)

    def end_trials(self) -> None:
        """Until now, a trial that was stopped could still have taken the place of one that failed."""
        for trial in self._study.get_trials(states=[TrialState.RUNNING]):
            if STOPS[-1] in trial.intermediate_values:
                self._study.tell(trial.number, trial.intermediate_values[STOPS[-1]])
            else:
                self._study.tell(trial.number, state=TrialState.PRUNED)


def _as_choice(value: object) -> str | float | None:
    return value if isinstance(value, str | int | float | None) else json.dumps(value)
