"""Settings that name a model, and how to load or reach it."""

from typing import Literal

from pydantic import Field

from reflectune.settings.base import Settings

DType = Literal["auto", "float32", "bfloat16", "float16"]


class ServerSettings(Settings):
    """An OpenAI-compatible server that generates in place of local weights."""

    url: str
    kind: Literal["vllm", "sglang", "llama.cpp", "transformers"] = "vllm"
    model: str | None = None  # the name that the server knows, where it is not the model's own
    api_key_env: str = "OPENAI_API_KEY"
    concurrency: int = Field(16, ge=1)
    retries: int = Field(5, ge=0)
    timeout: float = Field(300, gt=0)
    compare_weights: bool | None = None  # test its samples against local weights; unset, if they are here and small


class ModelSettings(Settings):
    """Which model to load, and how."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    dtype: DType = "auto"  # bfloat16 where the device is faster in it, else float32
    device_map: str | None = None
    load_in_4bit: bool = False
    trust_remote_code: bool = False


class GeneratorSettings(ModelSettings):
    """A model that generates text, from local weights or through a server."""

    thinking: bool = False
    thinking_tokens: int = Field(1024, ge=1)  # added to every reply's token limit when thinking is on
    server: ServerSettings | None = None


class NliSettings(ModelSettings):
    """The model that decides whether one text entails another."""

    model: str = "cross-encoder/nli-deberta-v3-base"
