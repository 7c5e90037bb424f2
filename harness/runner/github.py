"""Keeps one comment about a gate on its pull request. The last step of `action.yml` runs this."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx

from harness.runner.ci import ci_job

MAX_SUMMARY_CHARACTERS = 60_000
"""GitHub refuses a comment of over 65,536."""
CODES_WITH_A_SUMMARY = ("0", "1", "3", "4")
"""After any other exit code, a summary in the folder is from an earlier run."""
TIMEOUT_S = 20


def post_comment(environment: Mapping[str, str]) -> None:
    event = json.loads(Path(environment["GITHUB_EVENT_PATH"]).read_bytes())
    token = environment["BATCHLENS_TOKEN"].strip()
    if "pull_request" not in event or not token:
        return
    pull_request = event["pull_request"]
    marker = f"<!-- batchlens {hashlib.sha256(environment['BATCHLENS_NAME'].encode()).hexdigest()[:16]} -->"
    footer = f"For commit {pull_request['head']['sha']}, from [this run]({ci_job(environment)})."
    comment = {"body": f"{marker}\n{_summary(environment)}\n\n{footer}\n"}
    issues = f"/repos/{environment['GITHUB_REPOSITORY']}/issues"
    comments = f"{issues}/{pull_request['number']}/comments"
    headers = {"authorization": f"Bearer {token}", "accept": "application/vnd.github+json"}
    with httpx.Client(base_url=environment["GITHUB_API_URL"], headers=headers, timeout=TIMEOUT_S) as github:
        for earlier in _own_comments(github, comments):
            if earlier["body"].startswith(marker):
                github.patch(f"{issues}/comments/{earlier['id']}", json=comment).raise_for_status()
                return
        github.post(comments, json=comment).raise_for_status()


def _summary(environment: Mapping[str, str]) -> str:
    """A gate that could not run still has a text, so that an earlier commit's pass does not stay up."""
    path = Path(environment["BATCHLENS_OUT"], "summary.md")
    exit_code = environment["BATCHLENS_EXIT_CODE"]
    if exit_code not in CODES_WITH_A_SUMMARY or not path.is_file():
        return f"## bench gate: no verdict\n\nIt ended with exit code {exit_code}. The run's log says why."
    text = path.read_text(encoding="utf-8").strip()
    if len(text) <= MAX_SUMMARY_CHARACTERS:
        return text
    whole_paragraphs = text[:MAX_SUMMARY_CHARACTERS].rpartition("\n\n")[0]
    return f"{whole_paragraphs}\n\nThe rest is in the job's summary."


def _own_comments(github: httpx.Client, path: str) -> Iterator[dict[str, Any]]:
    """A person's token can ask whose it is. The token of a workflow or an app cannot, and writes as a bot."""
    user = github.get("/user")
    field, own = ("login", user.json()["login"]) if user.is_success else ("type", "Bot")
    url: str | None = f"{path}?per_page=100"
    while url:
        page = github.get(url).raise_for_status()
        yield from (each for each in page.json() if each["user"] and each["user"][field] == own)
        url = page.links.get("next", {}).get("url")


def main() -> None:
    try:
        post_comment(os.environ)
    except httpx.HTTPStatusError as error:
        advice = "A comment needs pull-requests: write, which a fork's or Dependabot's pull request does not get"
        status = error.response.status_code
        sys.exit(f"GitHub answered HTTP {status}. {advice}." if status == 403 else f"GitHub answered HTTP {status}.")
    except httpx.HTTPError as error:
        sys.exit(f"GitHub gave no answer: {type(error).__name__}.")


if __name__ == "__main__":
    main()
