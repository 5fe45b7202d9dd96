"""A request for a chat completion: what it may hold, and the refusal of anything else."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from rlhf.chat.tool_calls import name_of

MODEL = "policy"  # the one model that is served

_CHANGES_DISTRIBUTION = "training needs samples of the policy's own distribution"


class Refusal(Exception):
    """An HTTP error, with the fields of OpenAI's error object."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        fields = {"type": "invalid_request_error", "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **fields}}


def _only(*allowed: Any, because: str) -> Any:
    """A parameter that may only have one of these values."""

    def check(value: Any) -> Any:
        if value not in allowed:
            raise ValueError(f"only {' or '.join(map(repr, allowed))} is supported: {because}")
        return value

    return AfterValidator(check)


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") != "function" or "function" not in tool or not name_of(tool):
        raise ValueError('a tool needs "type": "function", and a "function" with a "name"')
    return tool


_Neutral = Annotated[Any, _only(0, because=_CHANGES_DISTRIBUTION)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]
_Tokens = Annotated[int, Field(ge=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class ChatRequest(_Strict):
    """The parameters of OpenAI's reference, and three of vLLM's."""

    model: str
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[Annotated[dict[str, Any], AfterValidator(_function)]] | None = None
    tool_choice: Annotated[Any, _only("auto", "none", because=_CHANGES_DISTRIBUTION)] = None
    parallel_tool_calls: bool | None = None
    max_tokens: _Tokens | None = None
    max_completion_tokens: _Tokens | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[Any, _only(0, because="the sampler keeps only its own token's")] = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: float | None = None
    reasoning_effort: str | None = None
    frequency_penalty: _Neutral = None
    presence_penalty: _Neutral = None
    logit_bias: Annotated[Any, _only({}, because=_CHANGES_DISTRIBUTION)] = None
    response_format: Annotated[Any, _only({"type": "text"}, because=_CHANGES_DISTRIBUTION)] = None
    modalities: list[Literal["text"]] | None = None

    top_k: int | None = None
    return_token_ids: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    # No reply depends on these.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def template_args(self) -> dict[str, Any]:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return (self.chat_template_kwargs or {}) | effort


def parse_request(body: bytes) -> ChatRequest:
    """Raises a `Refusal` that names the first parameter at fault."""
    try:
        fields = from_json(body, allow_inf_nan=False)
    except ValueError as fault:
        raise Refusal(f"The body is not valid JSON: {fault}.") from None
    if not isinstance(fields, dict):
        raise Refusal("The body must be a JSON object.")
    try:
        request = ChatRequest.model_validate({k: x for k, x in fields.items() if x is not None})
    except ValidationError as errors:
        error = errors.errors()[0]
        param = str(error["loc"][0])[:100]
        problem = error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            problem = "this parameter is not supported"
        raise Refusal(f"{param}: {problem}.", param=param) from None
    require_model(request.model)
    return request


def require_model(name: str) -> None:
    if name != MODEL:
        message = f"There is no model {name[:100]!r}. Use the `model` that the agent was given."
        raise Refusal(message, 404, "model_not_found", "model")
