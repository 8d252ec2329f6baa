"""Tells Cardinal which task each model call is for.

Python loads this file at its start, as its folder is on PYTHONPATH. It notes the `traceparent` of each request that
Starlette or FastAPI serves, and repeats it on the calls that the request's work makes to Cardinal's proxy. It needs no
package, imports none, and changes no other request.
"""

import contextlib
import contextvars
import functools
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

HEADER = "x-cardinal-traceparent"
PROXY = os.environ.get("CARDINAL_MODEL_URL", "") + "/"
serving = contextvars.ContextVar("cardinal_traceparent", default="")


def current() -> str:
    """A queue inside the process loses the context, but some carry OpenTelemetry's span across."""
    trace = sys.modules.get("opentelemetry.trace")
    if serving.get() or trace is None or not hasattr(trace, "get_current_span"):
        return serving.get()
    span = trace.get_current_span().get_span_context()
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-00" if span.is_valid else ""


def headers_for(url: object) -> dict[str, str]:
    parent = current() if str(url).startswith(PROXY) else ""
    return {HEADER: parent} if parent else {}


@contextlib.contextmanager
def within(parent: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(serving.reset, serving.set(parent))
        trace = sys.modules.get("opentelemetry.trace")
        if parent and trace and not trace.get_current_span().get_span_context().is_valid:
            with contextlib.suppress(ValueError):
                _, trace_id, span_id, flags = (int(field, 16) for field in parent.split("-"))
                span = trace.NonRecordingSpan(trace.SpanContext(trace_id, span_id, True, trace.TraceFlags(flags)))
                stack.enter_context(trace.use_span(span))
        yield


def patch_starlette(module: Any) -> None:
    serve = module.Starlette.__call__

    @functools.wraps(serve)
    async def traced(self: Any, scope: Any, receive: Any, send: Any) -> None:
        with within(dict(scope.get("headers", ())).get(b"traceparent", b"").decode("latin-1")):
            await serve(self, scope, receive, send)

    module.Starlette.__call__ = traced


def patch_httpx(module: Any) -> None:
    send, send_async = module.Client.send, module.AsyncClient.send

    @functools.wraps(send)
    def traced(self: Any, request: Any, **options: Any) -> Any:
        request.headers.update(headers_for(request.url))
        return send(self, request, **options)

    @functools.wraps(send_async)
    async def traced_async(self: Any, request: Any, **options: Any) -> Any:
        request.headers.update(headers_for(request.url))
        return await send_async(self, request, **options)

    module.Client.send, module.AsyncClient.send = traced, traced_async


def patch_aiohttp(module: Any) -> None:
    request = module.ClientSession._request

    @functools.wraps(request)
    async def traced(self: Any, method: str, url: Any, **options: Any) -> Any:
        if added := headers_for(url):
            options["headers"] = {**dict(options.get("headers") or {}), **added}
        return await request(self, method, url, **options)

    module.ClientSession._request = traced


def patch_http_client(module: Any) -> None:
    """It is under urllib3, requests and botocore."""
    end_headers = module.HTTPConnection.endheaders

    @functools.wraps(end_headers)
    def traced(self: Any, *arguments: Any, **options: Any) -> Any:
        for name, value in headers_for(f"http://{self.host}:{self.port}/").items():
            self.putheader(name, value)
        return end_headers(self, *arguments, **options)

    module.HTTPConnection.endheaders = traced


def carried(work: Callable[..., Any]) -> Callable[..., Any]:
    """The same work, for the present task on whichever thread runs it."""
    parent = current()

    def run(*arguments: Any, **options: Any) -> Any:
        token = serving.set(parent)
        try:
            return work(*arguments, **options)
        finally:
            serving.reset(token)

    return run


def patch_thread_pools(module: Any) -> None:
    submit = module.ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def traced(self: Any, work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        return submit(self, carried(work), *arguments, **options)

    module.ThreadPoolExecutor.submit = traced


def patch_threads(module: Any) -> None:
    start = module.Thread.start

    @functools.wraps(start)
    def traced(self: Any) -> Any:
        # A daemon usually outlives the task that starts it, and works for others.
        if not self.daemon and current():
            self.run = carried(self.run)
        return start(self)

    module.Thread.start = traced


PATCHES = {
    "starlette.applications": patch_starlette,
    "httpx": patch_httpx,
    "httpx2": patch_httpx,
    "aiohttp.client": patch_aiohttp,
    "http.client": patch_http_client,
    "concurrent.futures.thread": patch_thread_pools,
}


class Patcher:
    """Patches each of those modules when the program imports it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        patch = PATCHES.get(name)
        spec: Any = patch and importlib.machinery.PathFinder.find_spec(name, path)
        if patch is None or not isinstance(getattr(spec, "loader", None), importlib.machinery.SourceFileLoader):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            try:
                patch(module)
            except AttributeError as error:
                print(f"cardinal: cannot instrument {name}: {error}", file=sys.stderr)

        spec.loader.exec_module = execute_and_patch
        return spec


def run_the_images_own() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


patch_threads(threading)
for imported in PATCHES.keys() & sys.modules.keys():
    PATCHES[imported](sys.modules[imported])
sys.meta_path.insert(0, Patcher())
run_the_images_own()
