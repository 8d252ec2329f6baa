"""Checks model requests, given as a JSON list on standard input, against the vendors' SDKs."""

import collections.abc
import json
import re
import sys
import types
import typing

import botocore.session
import typing_extensions as te
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.validate import validate_parameters
from google.genai import types as google
from ollama._types import ChatRequest, Options
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

KEY = "sk-very-secret"


def problem(value, kind, path="$"):
    """Why a value is not of a type, with no coercion and no unknown fields."""
    origin, args = te.get_origin(kind), te.get_args(kind)
    if isinstance(kind, te.TypeAliasType):
        return problem(value, kind.__value__, path)
    if origin in (te.Annotated, te.Required, te.NotRequired):
        return problem(value, args[0], path)
    if origin in (typing.Union, types.UnionType):
        problems = [problem(value, option, path) for option in args]
        return max(problems, key=lambda text: text.split(":")[0].count(".")) if all(problems) else None
    if origin is te.Literal:
        return None if value in args else f"{path}: {value!r} is none of {args}"
    if te.is_typeddict(kind) and isinstance(value, dict):
        fields = te.get_type_hints(kind, include_extras=True)
        required = {name for name, field in fields.items() if te.get_origin(field) is te.Required}
        if odd := (value.keys() - fields.keys()) | (required - value.keys()):
            return f"{path}: unknown or missing {odd}"
        return first(problem(item, fields[name], f"{path}.{name}") for name, item in value.items())
    if origin is dict and isinstance(value, dict):
        return first(problem(item, args[1], f"{path}.{name}") for name, item in value.items())
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence) and isinstance(value, list):
        return first(problem(item, args[0], f"{path}.{index}") for index, item in enumerate(value))
    is_plain = kind in (str, int, float, bool, type(None))
    if kind is object or (is_plain and isinstance(value, (int, float) if kind is float else kind)):
        return None
    return f"{path}: {value!r} is not {kind}"


def first(problems):
    return next(filter(None, problems), None)


def typed(kind):
    def check(request):
        found = problem(request["body"], kind)
        assert not found, found

    return check


def claude(request):
    # These belong to the API version that we name, which is older than the SDK's.
    assert request["headers"].get("anthropic-version", "2023-06-01") == "2023-06-01"
    body = {name: value for name, value in request["body"].items() if name not in ("temperature", "top_p")}
    typed(MessageCreateParamsStreaming)({"body": body})


def vertex_claude(request):
    body = request["body"]
    assert body.pop("anthropic_version") == "vertex-2023-10-16" and "model" not in body
    claude(request | {"body": body | {"model": "m"}})


def gemini(request):
    body = request["body"]
    for content in [body.pop("systemInstruction"), *body.pop("contents")]:
        google.Content.model_validate_json(json.dumps(content))
    google.GenerateContentConfig.model_validate(body.pop("generationConfig") | {"tools": body.pop("tools")})
    assert not body, body


def bedrock(request):
    operation = botocore.session.Session().get_service_model("bedrock-runtime").operation_model("ConverseStream")
    validate_parameters(request["body"] | {"modelId": "m"}, operation.input_shape)
    headers = request["headers"]
    names, signature = re.search(r"SignedHeaders=(\S+), ?Signature=(\w+)", headers["authorization"]).groups()
    ours = AWSRequest("POST", request["url"], {name: headers[name] for name in names.split(";")}, request["text"].encode())
    ours.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials(KEY, KEY), "bedrock", "us-east-1")
    assert signature == signer.signature(signer.string_to_sign(ours, signer.canonical_request(ours)), ours)


def ollama(request):
    body = request["body"]
    ChatRequest.model_validate(body | {"messages": [message | {"images": None} for message in body["messages"]]})
    # The server has these two; the client does not.
    assert body.keys() - ChatRequest.model_fields.keys() <= {"truncate", "shift"}
    assert body["options"].keys() <= Options.model_fields.keys()


CHECKS = {
    "OpenAI": typed(CompletionCreateParamsStreaming),
    "Azure": typed(CompletionCreateParamsStreaming),
    "Responses": typed(ResponseCreateParamsStreaming),
    "Anthropic": claude,
    "VertexClaude": vertex_claude,
    "Gemini": gemini,
    "VertexGemini": gemini,
    "Bedrock": bedrock,
    "Ollama": ollama,
}

requests = json.load(sys.stdin)
for request in requests:
    try:
        CHECKS[request["api"]](request)
    except Exception as error:
        print(f"{request['api']}: {error!r:.600}")
print(len(requests), "requests fit")
