import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def test_each_dependency_is_bounded_around_its_tested_release():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    lines = [line for path in ROOT.glob("requirements*.txt") for line in path.read_text().splitlines()]
    tested = dict(line.split("==") for line in lines if "==" in line)
    for requirement in map(Requirement, [*project["dependencies"], *extras]):
        pinned = Version(tested[requirement.name])
        bounds = {bound.operator: Version(bound.version) for bound in requirement.specifier}
        assert pinned in requirement.specifier, requirement
        assert bounds.keys() == {">=", "<"}, requirement
        assert bounds[">="].release == pinned.release[:2], requirement
        assert bounds["<"] <= Version(str(pinned.major + 1)), requirement
