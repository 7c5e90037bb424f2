"""Reranking: the form that Cohere, Jina, vLLM and llama.cpp share, and that of Text Embeddings Inference (TEI).

Each prompt of a request is one document.
"""

from typing import Any, ClassVar

import msgspec
from msgspec import Raw, Struct

from harness.apis.base import Api, Headers, Inputs, ListedModel, ParsedReply, Response, Server
from harness.apis.numbers import Rows, as_floats
from harness.apis.route import Location
from harness.apis.tei import Tei, reported_times
from harness.traffic.rows import Vocabulary

QUERY_WORDS = 8


class _Reply(Struct, gc=False):
    results: list[Raw] = []
    data: list[Raw] = []
    error: Any = None


class _Score(Struct):
    index: int
    relevance_score: float | None = None
    score: float | None = None


class _TeiInfo(Struct):
    model_id: str
    max_client_batch_size: int


_decode = msgspec.json.Decoder(_Reply | list[Raw]).decode


class Rerank(Api):
    url_pattern = r"(?P<version>/v[12])?/rerank(ing)?"
    listing_route = "/v1/models"
    sends_prompt = False
    documents_field: ClassVar[str] = "documents"

    @classmethod
    def locate_without_route(cls, origin: str, path: str) -> Location:
        return super().locate_without_route(origin, path)._replace(version="/v1")

    @classmethod
    def list_models(cls, server: Server, response: Response) -> list[ListedModel]:
        listed = super().list_models(server, response)
        if listed:
            return listed
        info = _tei_info(server)
        return [ListedModel(info.model_id)] if info else []

    @classmethod
    def dialect(cls, server: Server) -> str | None:
        return "tei-rerank" if _tei_info(server) else None

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        return f"{server.location.root}{server.location.version}/rerank"

    def body(self, inputs: Inputs) -> bytes:
        query = " ".join(inputs.rng("query").choices(Vocabulary().words, k=QUERY_WORDS))
        fields = {"model": self._route.model, "query": query, self.documents_field: inputs.texts}
        return msgspec.json.encode(self._with_extra_body(fields))

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        reply = _decode(data)
        if isinstance(reply, _Reply) and reply.error:
            return ParsedReply(error=reply.error)
        count = len(reply if isinstance(reply, list) else reply.results or reply.data)
        is_cut = self._extra_body.keys() & {"top_n", "top_k"}
        return ParsedReply(has_output=count > 0, results=None if is_cut else count, reported=reported_times(headers))

    def numbers(self, data: bytes, headers: Headers) -> Rows:
        """The scores are put in the documents' order. If only the best are given, a near tie may change which."""
        reply = _decode(data)
        results = reply if isinstance(reply, list) else reply.results or reply.data
        scores = [msgspec.json.decode(each, type=_Score) for each in results]
        if len(scores) == self.inputs:
            scores.sort(key=lambda each: each.index)
        return [as_floats([each.score if each.relevance_score is None else each.relevance_score for each in scores])]


class TeiRerank(Rerank):
    documents_field = "texts"

    @classmethod
    def request_path(cls, server: Server, model: str) -> str:
        return f"{server.location.root}/rerank"


def _tei_info(server: Server) -> _TeiInfo | None:
    return server.client.read(Tei.listing_path(server.location), _TeiInfo)
