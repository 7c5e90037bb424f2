"""A stand-in for the routes of the Hugging Face hub that a download takes."""

import hashlib
import re
from urllib.parse import unquote, urlsplit

from harness.traffic.catalog import SourceOptions, load_profiles
from harness.traffic.rows import Recorded, as_text
from tests.support.mock_server import DROP

TOKEN = "hf_StandInToken0123456789"
ROUTE = re.compile(r"/(?:api/)?datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Hub:
    """It serves as the routes of a `mock_server`."""

    def __init__(self):
        self.commits, self.refs, self.gated, self.sizes = {}, {}, set(), {}
        self.downloads = []
        self.is_down = False

    def publish(self, name, files, revision="main"):
        files = {".gitattributes": "", **files}
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits[commit] = {
            path: each if isinstance(each, bytes) else each.encode() for path, each in files.items()
        }
        self.refs.setdefault(name, {}).update({revision: commit, commit: commit})
        return commit

    def get(self, path, missing):
        return self.answer if ROUTE.fullmatch(urlsplit(path).path) else missing

    def answer(self, request):
        if self.is_down:
            return DROP
        name, verb, revision, path = ROUTE.fullmatch(urlsplit(request.path).path).groups()
        if name not in self.refs:
            return 401, {}, {"x-error-code": "RepoNotFound"}
        commit = self.refs[name].get(unquote(revision or "main"))
        if not commit:
            return 404, {}, {"x-error-code": "RevisionNotFound"}
        files = self.commits[commit]
        if verb == "tree":
            return [self._entry(path, content) for path, content in files.items()]
        if verb != "resolve":
            return {"id": name, "sha": commit}
        if name in self.gated and request.headers.get("authorization") != f"Bearer {TOKEN}":
            return 401, {}, {"x-error-code": "GatedRepo"}
        if request.method == "GET":
            self.downloads.append(f"{name}/{unquote(path)}")
        content = files[unquote(path)]
        return 200, content, {"x-repo-commit": commit, "etag": f'"{hashlib.sha1(content).hexdigest()}"'}

    def _entry(self, path, content):
        size = self.sizes.get(path, len(content))
        return {"type": "file", "path": path, "size": size, "oid": hashlib.sha1(content).hexdigest()}


def prompts_of(name, **options):
    """The texts, the description and the warnings. huggingface_hub reads its variables once, so run this in a child."""
    [source] = load_profiles(["steady"], SourceOptions(prompts=name, **options)).values()
    texts = [as_text(Recorded.decode(each).prompt) for each in source.prompt_files[name].texts.spool.records()]
    return texts, source.description, source.warnings
