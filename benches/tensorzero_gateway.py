"""Runs the gateway in TensorZero's wheel. The arguments are its configuration file and Valkey's URL."""

import importlib
import signal
import sys

gateway = importlib.import_module("tensorzero.tensorzero")._start_http_gateway(
    config_file=sys.argv[1], clickhouse_url=None, postgres_url=None, valkey_url=sys.argv[2], async_setup=False
)
print("it is at", gateway.base_url.removesuffix("/openai/v1"), flush=True)
signal.pause()
