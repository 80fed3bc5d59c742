"""Each cloud's model endpoints. Any other path of a cloud answers a good credential with 418."""

import json
import re
import urllib.request
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote

from .logins import MARK, Logins
from .wire import Call, Reply, frame, in_frames

BEDROCK = "bedrock-runtime.eu-west-1.amazonaws.com"
MANTLE = "bedrock-mantle.eu-west-1.api.aws"
FOUNDRY = "ours.services.ai.azure.com"
VERTEX = {
    "aiplatform.googleapis.com": "global",
    "europe-west1-aiplatform.googleapis.com": "europe-west1",
}
LOGINS = "login.test"
HOSTS = [BEDROCK, MANTLE, FOUNDRY, *VERTEX, LOGINS]

ALIASED = "claude-haiku-4-5"
"""What answers for a deployment or an ARN."""
NO_ACCESS = "You don't have access to the model with the specified model ID."
UNKNOWN = "Publisher Model was not found or your project does not have access to it."
QUOTA = "Quota exceeded for aiplatform.googleapis.com/online_prediction_requests_per_base_model."


def error(status: int, code: str, message: str) -> Reply:
    return Reply(status, {"type": "error", "error": {"type": code, "message": message}})


def google(status: int, code: str, message: str) -> Reply:
    return Reply(status, [{"error": {"code": status, "message": message, "status": code}}])


def aws(status: int, code: str, message: str) -> Reply:
    return Reply(status, {"message": message}, {"x-amzn-errortype": code})


FAULTS = {
    (BEDROCK, "not_enabled"): aws(403, "AccessDeniedException", NO_ACCESS),
    (BEDROCK, "wrong_region"): aws(
        400, "ValidationException", "The provided model identifier is invalid."
    ),
    (BEDROCK, "throttled"): aws(429, "ThrottlingException", "Too many tokens, please wait."),
    (BEDROCK, "throttled_in_stream"): Reply(
        200,
        frame({"message": "Too many tokens, please wait."}, "exception", "throttlingException"),
        {"content-type": "application/vnd.amazon.eventstream"},
    ),
    (MANTLE, "not_enabled"): error(403, "permission_error", NO_ACCESS),
    (MANTLE, "wrong_region"): error(404, "not_found_error", "The model does not exist"),
    (MANTLE, "throttled"): error(429, "rate_limit_error", "Too many requests"),
    ("vertex", "not_enabled"): google(404, "NOT_FOUND", UNKNOWN),
    ("vertex", "wrong_region"): google(
        400, "FAILED_PRECONDITION", "Publisher Model is not servable in region europe-west1."
    ),
    ("vertex", "throttled"): google(429, "RESOURCE_EXHAUSTED", QUOTA),
    (FOUNDRY, "not_enabled"): error(404, "DeploymentNotFound", "The deployment does not exist."),
    (FOUNDRY, "throttled"): error(429, "RateLimitReached", "Rate limit of 50 per 60s exceeded."),
}


class Clouds:
    def __init__(self, model_url: str) -> None:
        self.model_url = model_url
        self.logins = Logins()
        self.fault = ""

    def answer(self, call: Call) -> Reply:
        if call.host == LOGINS or call.path == "/token":
            return self.logins.issue(call, self.fault == "logged_out")
        if call.host == BEDROCK:
            return self.bedrock(call)
        if call.host in VERTEX:
            return self.vertex(call)
        if call.host == MANTLE:
            self.logins.check_aws(call, "eu-west-1", "bedrock-mantle")
        elif call.headers.get("x-api-key") != MARK and not self.logins.is_bearer(call):
            return error(401, "401", "Access denied due to an invalid key or token.")
        if call.path == "/anthropic/v1/messages/count_tokens":
            return Reply(200, {"input_tokens": 9})
        if (call.method, call.path) != ("POST", "/anthropic/v1/messages"):
            return Reply(418, {})
        body = json.loads(call.body)
        if "anthropic-version" not in call.headers or "model" not in body:
            return error(400, "invalid_request_error", "a model and a version are required")
        return self.ask(call.host, body, body["model"], body.get("stream", False))

    def bedrock(self, call: Call) -> Reply:
        self.logins.check_aws(call, "eu-west-1", "bedrock")
        path = re.fullmatch(r"/model/([^/]+)/invoke(-with-response-stream)?", call.path)
        if not path or call.method != "POST":
            return Reply(418, {})
        body = json.loads(call.body)
        if body.get("anthropic_version") != "bedrock-2023-05-31" or {"model", "stream"} & set(body):
            return aws(400, "ValidationException", "Malformed input request")
        reply = self.ask(BEDROCK, body, unquote(path[1]), bool(path[2]))
        return in_frames(reply.body) if path[2] and reply.status == 200 else reply

    def vertex(self, call: Call) -> Reply:
        if not self.logins.is_bearer(call):
            return google(401, "UNAUTHENTICATED", "Request had invalid authentication credentials.")
        models = f"/v1/projects/ours/locations/{VERTEX[call.host]}/publishers/anthropic/models"
        path = re.fullmatch(rf"{models}/([^/:]+):(rawPredict|streamRawPredict)", call.path)
        if not path or call.method != "POST":
            return Reply(418, {})
        body = json.loads(call.body)
        if body.get("anthropic_version") != "vertex-2023-10-16":
            return google(400, "INVALID_ARGUMENT", "anthropic_version: Field required")
        if path[1] == "count-tokens":
            return Reply(200, {"input_tokens": 9})
        return self.ask("vertex", body, path[1], path[2] == "streamRawPredict")

    def ask(self, cloud: str, body: dict[str, Any], model: str, is_stream: bool) -> Reply:
        """The scripted model's answer, which names the model as Anthropic does."""
        fault = self.fault if is_stream else self.fault.removesuffix("_in_stream")
        if refusal := FAULTS.get((cloud, fault)):
            raise refusal
        named = re.search(r"claude-[a-z]+(-\d)+(?!\d)", model)
        body = {**body, "model": named[0] if named else ALIASED, "stream": is_stream}
        request = urllib.request.Request(
            f"{self.model_url}/v1/messages", json.dumps(body).encode(), {"x-api-key": "double"}
        )
        try:
            answer = urllib.request.urlopen(request)
        except HTTPError as failure:
            return Reply(failure.code, failure.read())
        return Reply(200, answer.read(), {"content-type": answer.headers["content-type"]})
