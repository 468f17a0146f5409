"""The routes as an OpenAPI document. Its schemas come from the messages' own types."""

import functools
import importlib.metadata
import json
from typing import Any

import msgspec

from stoker._protocol import messages

_REFUSALS = {
    400: "The request is malformed.",
    401: "The token is missing or wrong.",
    403: "The token may only read.",
    404: "There is no such thing.",
    408: "The body took too long to arrive.",
    413: "The request is past a limit of size.",
    422: "No worker can build it, or a trace's bytes do not have its digest.",
    429: "The queue is full. Retry-After says how many seconds to wait.",
    503: "The broker or the store is down, or no worker is running.",
}
_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


@functools.cache
def document() -> dict[str, Any]:
    (lookup, status, traces, health, refusal), schemas = msgspec.json.schema_components(
        (messages.Lookup, messages.BuildStatus, messages.Traces, messages.Health, messages.Refusal),
        ref_template="#/components/schemas/{name}",
    )

    def route(summary: str, content: Any, *refusals: int, **more: Any) -> dict[str, Any]:
        responses: dict[str, Any] = {"204": {"description": summary}}
        if content:
            responses = {"200": {"description": summary, "content": content}}
        for code in (401, *refusals):
            responses[str(code)] = {"description": _REFUSALS[code], "content": _json(refusal)}
        return {"summary": summary, "responses": responses, **more}

    def part(name: str) -> dict[str, Any]:
        schema = {"type": "string", "pattern": f"^{messages.DIGEST}$"}
        return {"name": name, "in": "path", "required": True, "schema": schema}

    def named(summary: str, content: Any, *more: Any, by: str = "digest") -> dict[str, Any]:
        return {"get": route(summary, content, 400, 404, 503, parameters=[part(by), *more])}

    def number(name: str, text: str) -> dict[str, Any]:
        schema = {"type": "integer", "minimum": 0, "maximum": 10**18 - 1}
        return {"name": name, "in": "query", "description": text, "schema": schema}

    body = {"description": "MessagePack in zstd.", "required": True, "content": _BYTES}
    refusals = (400, 403, 408, 413, 422, 429, 503)
    submit = route("The job, which has ended.", _json(status), *refusals, requestBody=body)
    submit["responses"]["202"] = {"description": "The job, under way.", "content": _json(status)}
    trace = named("The bytes of a trace.", _BYTES, part("digest"), by="name")
    trace["put"] = route(
        "The trace is stored.",
        None,
        *(400, 403, 404, 408, 413, 422, 503),
        parameters=trace["get"]["parameters"],
        requestBody=body | {"description": "Bytes that the server never opens."},
    )
    alive = {"type": "object", "required": ["ok"]}
    paths = {
        "/v1/keys/{digest}": named("The variants of a key.", _json(lookup)),
        "/v1/builds": {"post": submit},
        "/v1/builds/{digest}": named(
            "A job, once it has ended or the wait is over.",
            _json(status),
            number("wait", "Seconds, of which at most 30 count."),
            number("calls", "How often the graph has been called."),
        ),
        "/v1/blobs/{digest}": named("The bytes that have this digest.", _BYTES),
        "/v1/traces/{name}": named("A name's traces, the newest first.", _json(traces), by="name"),
        "/v1/traces/{name}/{digest}": trace,
        "/healthz": {"get": route("Versions and counters.", _json({"anyOf": [health, alive]}))},
        "/metrics": {"get": route("Metrics for Prometheus.", {"text/plain": {}})},
        "/": {"get": route("The page for people.", {"text/html": {}})},
        "/builds/{digest}": named("A recent job's page.", {"text/html": {}}),
    }
    # Python's anchors are not those of JSON Schema.
    schemas = json.loads(json.dumps(schemas).replace(r"\\A", "^").replace(r"\\Z", "$"))
    return {
        "openapi": "3.1.0",
        "info": {"title": "stoker", "version": importlib.metadata.version("stoker")},
        "paths": paths,
        "security": [{"token": []}, {}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(schema: Any) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
