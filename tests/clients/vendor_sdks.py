"""Runs jobs, given as a JSON list on standard input, each with its vendor's own SDK. Prints what the SDK gave for each."""

import json
import sys

import anthropic
import botocore.session
import ollama
import openai
from google import genai

QUESTION = "Answer in one sentence: what is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Gives the weather.", "parameters": SCHEMA}


def dump(result, mode):
    items = result if mode == "stream" else [result]
    return [item.model_dump(mode="json", exclude={"sdk_http_response"}, exclude_none=True, warnings=False) for item in items]


def with_openai(api, mode, url, key, tools):
    if api == "Azure":
        client = openai.AzureOpenAI(azure_endpoint=url, api_key=key, api_version="2024-10-21")
    else:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key)
    if mode == "embed":
        return dump(client.embeddings.create(model="m", input="Hi"), mode)
    options = {"model": "m", "temperature": 0, "stream": mode == "stream"}
    if api == "Responses":
        return dump(client.responses.create(input=QUESTION, tools=[{"type": "function", **FUNCTION}], **options), mode)
    options |= {"tools": [{"type": "function", "function": FUNCTION}]} if tools else {}
    options |= {"stream_options": {"include_usage": True}} if mode == "stream" else {}
    return dump(client.chat.completions.create(messages=MESSAGES, **options), mode)


def with_anthropic(api, mode, url, key, tools):
    if api == "VertexClaude":
        client = anthropic.AnthropicVertex(base_url=f"{url}/v1", region="global", project_id="any", access_token=key)
    else:
        client = anthropic.Anthropic(base_url=url, api_key=key)
    options = {"tools": [{"name": "weather", "input_schema": SCHEMA}]} if tools else {"extra_body": {"temperature": 0}}
    return dump(client.messages.create(model="m", max_tokens=1000, messages=MESSAGES, stream=mode == "stream", **options), mode)


def with_google(api, mode, url, key, tools):
    client = genai.Client(vertexai=api == "VertexGemini", api_key=key, http_options={"base_url": url})
    if mode == "embed":
        return dump(client.models.embed_content(model="text-embedding-005", contents="Hi"), mode)
    generate = client.models.generate_content_stream if mode == "stream" else client.models.generate_content
    return dump(generate(model="m", contents=QUESTION, config={"tools": [{"function_declarations": [FUNCTION]}]}), mode)


def with_botocore(api, mode, url, key, tools):
    keys = {"aws_access_key_id": "any", "aws_secret_access_key": "any", "aws_session_token": key}
    client = botocore.session.Session().create_client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    if mode == "embed":
        return json.load(client.invoke_model(modelId="m", body=json.dumps({"inputText": "Hi"}))["body"])
    request = {
        "modelId": "m",
        "messages": [{"role": "user", "content": [{"text": QUESTION}]}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]},
    }
    if mode == "stream":
        return list(client.converse_stream(**request)["stream"])
    return client.converse(**request) | {"ResponseMetadata": None}


def with_ollama(api, mode, url, key, tools):
    client = ollama.Client(url, headers={"authorization": f"Bearer {key}"})
    if mode == "embed":
        return dump(client.embed("m", "Hi"), mode)
    tools = [{"type": "function", "function": FUNCTION}] if tools else None
    return dump(client.chat("m", MESSAGES, tools=tools, options={"temperature": 0}, stream=mode == "stream"), mode)


SDKS = {
    "OpenAI": with_openai,
    "Azure": with_openai,
    "Responses": with_openai,
    "Anthropic": with_anthropic,
    "VertexClaude": with_anthropic,
    "Gemini": with_google,
    "VertexGemini": with_google,
    "Bedrock": with_botocore,
    "Ollama": with_ollama,
}


def run(job):
    try:
        return SDKS[job["api"]](**job)
    except Exception as error:
        return {"error": f"{job['api']}: {error}"}


json.dump([run(job) for job in json.load(sys.stdin)], sys.stdout)
