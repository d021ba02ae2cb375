"""Settings that name a model and say how to load or reach it, the judge among them."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from reflectune.common import UserError
from reflectune.settings import protocol


class Settings(BaseModel):
    """Typed, immutable settings that refuse an unknown key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def requires_placeholders(*names: str) -> AfterValidator:
    """Require a template to hold these placeholders: `Annotated[str, requires_placeholders("question")]`."""

    def check(template: str) -> str:
        for name in names:
            if f"{{{name}}}" not in template:
                raise ValueError(f"must hold {{{name}}}")
        return template

    return AfterValidator(check)


DType = Literal["auto", "float32", "bfloat16", "float16"]


class ServerSettings(Settings):
    """An OpenAI-compatible server that generates in place of local weights."""

    url: str
    kind: Literal["vllm", "sglang", "llama.cpp", "transformers"] = "vllm"
    model: str | None = None  # the name that the server knows, where it is not the model's own
    api_key_env: str | None = None  # the variable with this server's key; unset, none is sent
    concurrency: int = Field(16, ge=1)
    retries: int = Field(5, ge=0)
    timeout: float = Field(300, gt=0)
    compare_weights: bool | None = None  # test its samples against local weights; unset, if they are here and small

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str) -> str:
        if any(mark in url for mark in "@?#"):  # not a ValueError, whose report would quote the address
            raise UserError(
                "server.url is stored with the results, so it may hold no user, password or query; "
                "put the key, or `Basic BASE64`, into an environment variable, and name that in server.api_key_env."
            )
        return url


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


class Wording(Settings):
    """The six strings of the judge's chats."""

    system: str = protocol.SYSTEM
    reference_request: Annotated[str, requires_placeholders("question")] = protocol.REFERENCE_REQUEST  # also {n}
    summary_request: Annotated[str, requires_placeholders("question")] = protocol.SUMMARY_REQUEST
    sample_line: Annotated[str, requires_placeholders("answer")] = protocol.SAMPLE_LINE  # also {i}, from 1
    reference_cloze: Annotated[str, requires_placeholders("masked")] = protocol.CLOZE_REQUEST
    summary_cloze: Annotated[str, requires_placeholders("masked")] = protocol.CLOZE_REQUEST


class JudgeSettings(ModelSettings):
    """Which model judges, and how it is asked."""

    temperature: float = Field(protocol.TEMPERATURE, gt=0)
    stop_words: tuple[str, ...] = protocol.STOP_WORDS
    max_clozes: int | None = Field(None, ge=1)  # for each question; a seeded draw, the same for all of its summaries
    wording: Wording = Wording()


def reference_text(answers: Sequence[str], wording: Wording) -> str:
    """Write answers as the judge's reference shows them, one numbered line each."""
    return protocol.answer_lines(answers, wording.sample_line)
