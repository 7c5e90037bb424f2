"""The commit and the job of a run, from the variables of GitHub, GitLab, Buildkite, CircleCI or Jenkins."""

import re
from collections.abc import Mapping

COMMITS = ("BATCHLENS_COMMIT", "GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "CIRCLE_SHA1", "GIT_COMMIT")
JOBS = ("CI_JOB_URL", "BUILDKITE_BUILD_URL", "CIRCLE_BUILD_URL", "BUILD_URL")


def commit(environment: Mapping[str, str]) -> str | None:
    return next(filter(None, map(environment.get, COMMITS)), None)


def ci_job(environment: Mapping[str, str]) -> str | None:
    """The job's URL, without any password or query."""
    url = next(filter(None, map(environment.get, JOBS)), None)
    run = environment.get("GITHUB_RUN_ID")
    if run:
        server = environment.get("GITHUB_SERVER_URL", "https://github.com")
        url = f"{server}/{environment.get('GITHUB_REPOSITORY', '')}/actions/runs/{run}"
    return url and re.sub(r"(?<=://)[^/]*@|[?#].*", "", url)
