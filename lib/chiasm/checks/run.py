"""Runs a check through a gateway."""

from chiasm.checks.results import Result
from chiasm.checks.suite import Check
from chiasm.documents import Json
from chiasm.errors import ChiasmError, InvalidRequestError
from chiasm.http_client import HttpClient


async def run_check(api: HttpClient, check: Check, baseline: Result | None) -> Result:
    """Records a check's prompt, answer and log-probabilities, and scores the baseline's answer if there is one.

    A refusal of the request is a result. Any other failure says nothing about the model, and is raised.
    """
    try:
        return await _run(api, {**check.request, "model": api.model}, baseline)
    except InvalidRequestError as error:
        if error.code == "invalid_image_url":
            raise ChiasmError(f"Cannot fetch the media of the check {check.name}: {error}") from error
        return Result(refusal=str(error))
    except (LookupError, TypeError) as error:
        raise ChiasmError("The server's reply lacks fields that checks need. Is it a Chiasm gateway?") from error


async def _run(api: HttpClient, request: Json, baseline: Result | None) -> Result:
    async def score(token_ids: list[int]) -> list[Json]:
        return list((await api.post("/v1/chat/score", {**request, "answer_token_ids": token_ids}))["logprobs"])

    explained = await api.post("/v1/explain", request)
    reply = await api.post("/v1/chat/completions", {**request, "temperature": 0, "return_token_ids": True})
    choice = reply["choices"][0]
    own_scores = baseline_scores = await score(choice["token_ids"])
    is_comparable = baseline and baseline.prompt_fingerprint == explained["prompt_fingerprint"]
    if baseline and is_comparable and baseline.token_ids != choice["token_ids"]:
        baseline_scores = await score(baseline.token_ids)
    message = choice["message"]
    calls = ["{name}({arguments})".format_map(call["function"]) for call in message.get("tool_calls", [])]
    return Result(
        prompt=explained["prompt"],
        prompt_fingerprint=explained["prompt_fingerprint"],
        media=[_describe_media(item) for item in (*explained["images"], *explained["videos"])],
        settings=_settings(explained),
        answer="\n".join(filter(None, [message["content"], *calls])),
        reasoning=message["reasoning"] or "",
        was_cut=choice["finish_reason"] == "length",
        token_ids=choice["token_ids"],
        tokens=[entry["token"] for entry in own_scores],
        logprobs=[entry["logprob"] for entry in own_scores],
        logprobs_of_baseline=[entry["logprob"] for entry in baseline_scores] if is_comparable else None,
    )


def _describe_media(item: Json) -> str:
    """Summarizes one image or video. The line is stored and compared across releases, so its wording is fixed."""
    unit = "tiles" if "tiles" in item else "frames"
    size = f"{item['width']}x{item['height']}"
    return f"{item['place']}: file {item['sha256'][:12]}, {size}, {unit} {item[unit]}, tokens {item['tokens']}"


def _settings(explained: Json) -> Json:
    """Picks out the settings that affect answers. They are stored and compared by name, so the names are fixed."""
    sampling = {f"default {name}": value for name, value in explained["sampling"].items() if name != "max_tokens"}
    return {
        "stop tokens": [token["text"] for token in explained["stop_tokens"]],
        "reasoning markers": explained["reasoning"]["markers"] or "none",
        "tool call parser": explained["tool_call_parser"] or "none",
        **{name: value for name, value in sampling.items() if value is not None},
    }
