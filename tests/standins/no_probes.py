"""A pytest plugin that answers for the probes, and has no fork server to start ranks from."""

from types import SimpleNamespace

from shardcheck.plugin.runtime import Runtime
from shardcheck.protocol.messages import BackendInfo


def answer(name, named):
    if name == "cpu" or (name == "sim" and named):
        versions = {"torch": "2.13.0"}
        return BackendInfo(
            name, name, "gloo", "", False, name == "sim", None, False, "made up", {}, versions
        )
    if name == "sim":
        return BackendInfo(name, name, simulated=True)
    return BackendInfo(name, "hpu" if name == "hpu" else "", problem="no such card")


def probe(runtime, names):
    implied = ["cpu", "hpu", "sim"] if "auto" in names else []
    found = {name: answer(name, name in names) for name in (*implied, *names) if name != "auto"}
    return SimpleNamespace(found=lambda: found, autoload_is_broken=False)


Runtime.probe = probe
Runtime.server = SimpleNamespace(close=lambda: None)
