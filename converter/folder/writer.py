"""Converting a model from one file to another, with its reports and its plan."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from ..api import convert_model
from ..conversion import AnyPath
from ..errors import InputError, ToleranceError
from ..files.atomic import check_target
from ..report.formats import renderer


class RefusedError(ToleranceError):
    """A model failed its check, and was not written."""

    summary: dict[str, Any]


class Writer:
    """It refuses a bad path at once, and not after a long conversion."""

    def __init__(
        self, destination: Path, reports: Iterable[AnyPath], plan: AnyPath | None, force: bool, require_check: bool
    ) -> None:
        self._reports, self._plan = [Path(each) for each in reports], plan
        self._force, self._require_check = force, require_check
        self._inputs: list[Path] = []
        self.extras = [*self._reports, *([Path(plan)] if plan else [])]
        for path in self._reports:
            renderer(path)
        require_distinct(destination, self.extras)
        for path in self.extras:
            if path.resolve().is_relative_to(destination.resolve()):
                raise InputError(f"{path} is inside {destination}, which is written whole; name another place")

    def protect(self, files: Iterable[Path], arguments: Mapping[str, Any]) -> None:
        """Never write over these files, or those that the arguments name. Saving guards a model's data files too."""
        named = (arguments.get(name) for name in ("data", "plan", "lists"))
        self._inputs += [*files, *(Path(each) for each in named if isinstance(each, str | os.PathLike))]

    def convert(
        self, name: str, model: Path, target: Path, output: Path, arguments: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Write to `target`, and return the summary. That calls the model `name`, and the result `output`."""
        for path in (target, *self.extras):
            check_target(path, self._inputs)
        result = convert_model(model, force=True, **arguments)
        try:
            if result.check.is_broken or self._require_check or not self._force:
                result.check.require(passed=self._require_check)
        except ToleranceError as error:
            for path in self._reports:  # It is most useful when the model is refused.
                result.save_report(path)
            refusal = RefusedError(str(error))
            refusal.summary = {"output": None, "model": name, **result.summary()}
            raise refusal from None
        result.save(target)
        result._output = str(output)
        for path in self._reports:
            result.save_report(path)
        if self._plan:
            result.save_plan(self._plan)
        return {"output": str(output), "model": name, **result.summary()}


def require_distinct(output: Path, others: Sequence[Path]) -> None:
    for first, second in combinations([output, Path(f"{output}.data"), *others], 2):
        if first.resolve() == second.resolve():
            raise InputError(f"{first} is named for two outputs; give each its own name")
