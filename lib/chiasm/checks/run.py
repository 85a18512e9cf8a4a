"""Runs a check through a gateway."""

from chiasm.checks.results import Result
from chiasm.checks.suite import Check
from chiasm.documents import Json
from chiasm.errors import ChiasmError, InvalidRequestError
from chiasm.http_client import HttpClient


async def run_check(api: HttpClient, check: Check, baseline: Result | None) -> Result:
    """A refusal of the request is a result. Any other failure says nothing of the model, and is raised."""
    try:
        return await _run(api, {**check.request, "model": api.model}, baseline)
    except InvalidRequestError as error:
        if error.code == "invalid_image_url":
            raise ChiasmError(f"The check {check.name} lacks its media: {error}") from error
        return Result(refusal=str(error))
    except (LookupError, TypeError) as error:
        raise ChiasmError("The server does not answer as a Chiasm gateway does.") from error


async def _run(api: HttpClient, request: Json, baseline: Result | None) -> Result:
    async def score(token_ids: list[int]) -> list[Json]:
        return list((await api.post("/v1/chat/score", {**request, "answer_token_ids": token_ids}))["logprobs"])

    seen = await api.post("/v1/explain", request)
    reply = await api.post("/v1/chat/completions", {**request, "temperature": 0, "return_token_ids": True})
    choice = reply["choices"][0]
    own = earlier = await score(choice["token_ids"])
    is_comparable = baseline and baseline.prompt_fingerprint == seen["prompt_fingerprint"]
    if baseline and is_comparable and baseline.token_ids != choice["token_ids"]:
        earlier = await score(baseline.token_ids)
    message = choice["message"]
    calls = ["{name}({arguments})".format_map(call["function"]) for call in message.get("tool_calls", [])]
    return Result(
        prompt=seen["prompt"],
        prompt_fingerprint=seen["prompt_fingerprint"],
        media=[_describe_media(item) for item in (*seen["images"], *seen["videos"])],
        settings=_settings(seen),
        answer="\n".join(filter(None, [message["content"], *calls])),
        reasoning=message["reasoning"] or "",
        was_cut=choice["finish_reason"] == "length",
        token_ids=choice["token_ids"],
        tokens=[entry["token"] for entry in own],
        logprobs=[entry["logprob"] for entry in own],
        logprobs_of_baseline=[entry["logprob"] for entry in earlier] if is_comparable else None,
    )


def _describe_media(item: Json) -> str:
    unit = "tiles" if "tiles" in item else "frames"
    size = f"{item['width']}x{item['height']}"
    return f"{item['place']}: file {item['sha256'][:12]}, {size}, {unit} {item[unit]}, tokens {item['tokens']}"


def _settings(seen: Json) -> Json:
    sampling = {f"default {name}": value for name, value in seen["sampling"].items() if name != "max_tokens"}
    return {
        "stop tokens": [token["text"] for token in seen["stop_tokens"]],
        "reasoning markers": seen["reasoning"]["markers"] or "none",
        "tool call parser": seen["tool_call_parser"] or "none",
        **{name: value for name, value in sampling.items() if value is not None},
    }
