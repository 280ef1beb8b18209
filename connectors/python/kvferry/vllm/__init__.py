"""kvferry as a KV connector of vLLM. docs/vllm.md has the command and the options."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvferry.vllm._connector import KVFerryConnector

__all__ = ["KVFerryConnector"]


def __getattr__(name: str) -> Any:
    # On demand, so that the worker's half can be tested and measured where there is no vLLM.
    if name == "KVFerryConnector":
        from kvferry.vllm._connector import KVFerryConnector

        return KVFerryConnector
    raise AttributeError(f"kvferry.vllm has no {name!r}: the connector is KVFerryConnector")
