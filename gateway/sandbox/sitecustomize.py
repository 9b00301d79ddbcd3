"""Makes Python trust the gateway's CA even where a library names its own roots, as Stripe's does."""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

HERE = os.path.dirname(__file__)
CA = os.path.join(os.path.dirname(HERE), "ca.pem")


def trust_gateway(ssl: Any) -> None:
    load = ssl.SSLContext.load_verify_locations

    def load_with_gateway(self: Any, *args: Any, **kwargs: Any) -> None:
        load(self, *args, **kwargs)
        if os.path.getsize(CA):
            load(self, CA)

    ssl.SSLContext.load_verify_locations = load_with_gateway


class SslFinder:
    """Waits for `import ssl`, which would slow every start of Python if it came now."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "ssl" else None
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_trust(module: Any) -> None:
                run(module)
                trust_gateway(module)

            spec.loader.exec_module = run_and_trust
        return spec


def run_hidden_namesake() -> None:
    elsewhere = [folder for folder in sys.path if folder != HERE]
    spec = importlib.machinery.PathFinder.find_spec(__name__, elsewhere)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "ssl" in sys.modules:
    trust_gateway(sys.modules["ssl"])
else:
    sys.meta_path.insert(0, SslFinder())
run_hidden_namesake()
