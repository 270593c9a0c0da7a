"""A pytest plugin that logs each outcome at once, so that results survive a kill or a crash."""

import json
from pathlib import Path

import pytest


class OutcomeLog:
    """Lines of [id, outcome]. A later line for a test replaces an earlier one."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._add(report.nodeid, report.outcome, _detail(report))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self._add(item.nodeid, "pending", "")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._add(report.nodeid, report.outcome, _detail(report))

    def _add(self, name: str, status: str, detail: str) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps([name, {"status": status, "detail": detail}]) + "\n")


def _detail(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):  # the file, the line and the reason of a skip
        return report.longrepr[2].removeprefix("Skipped: ")
    return report.longreprtext[-4000:]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcome-log", type=Path, required=True, help="The file to add each test's outcome to.")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(OutcomeLog(config.getoption("outcome_log")))
