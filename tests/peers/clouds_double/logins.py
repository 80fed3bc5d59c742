"""Hands out credentials that end early, and checks them. botocore checks each signature."""

import re
import time
from urllib.parse import parse_qs

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from .wire import Call, Reply

MARK = "cloud-marker-31c9"
"""Every secret holds this. Alone, it is the API key, the secret key and each lasting secret."""
CALLS_A_LOGIN = 2
SIGNATURE = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/\d{8}/([\w-]+)/([\w-]+)/aws4_request, "
    r"SignedHeaders=([\w;-]+), Signature=(\w+)"
)


class Logins:
    def __init__(self) -> None:
        self.calls_left: dict[str, int] = {}

    def issue(self, call: Call, is_logged_out: bool) -> Reply:
        """Each login says that it lasts an hour."""
        token, end = f"{MARK}-{len(self.calls_left)}", int(time.time()) + 3600
        self.calls_left[token] = CALLS_A_LOGIN
        if call.path == "/federation/credentials":
            if is_logged_out or call.headers.get("x-amz-sso_bearer_token") != MARK:
                kind = {"x-amzn-errortype": "UnauthorizedException"}
                return Reply(401, {"message": "Session token not found or invalid"}, kind)
            keys = {"accessKeyId": "ASIA1", "secretAccessKey": MARK, "sessionToken": token}
            return Reply(200, {"roleCredentials": {**keys, "expiration": end * 1000}})
        if is_logged_out or MARK.encode() not in call.body:
            why = "The token has expired or was revoked."
            return Reply(400, {"error": "invalid_grant", "error_description": why})
        if call.path.endswith("/oauth2/v2.0/token"):
            scope = parse_qs(call.body.decode())["scope"]
            assert scope == ["https://cognitiveservices.azure.com/.default"]
        lasts = {"expires_in": 3600, "ext_expires_in": 3600, "expires_on": end}
        return Reply(200, {"access_token": token, "token_type": "Bearer", **lasts})

    def spend(self, token: str) -> bool:
        """Whether this token is good for one more call."""
        if token not in self.calls_left:
            return token == MARK
        self.calls_left[token] -= 1
        return self.calls_left[token] >= 0

    def is_bearer(self, call: Call) -> bool:
        scheme, _, token = call.headers.get("authorization", "").partition(" ")
        return scheme == "Bearer" and self.spend(token)

    def check_aws(self, call: Call, region: str, service: str) -> None:
        signed = SIGNATURE.fullmatch(call.headers.get("authorization", ""))
        if not signed:
            if not self.is_bearer(call):
                raise Reply(403, {"Message": "Authentication failed: the API Key is not valid."})
            return
        key, *scope, names, signature = signed.groups()
        if scope != [region, service]:
            raise Reply(403, {"message": "Credential should be scoped to a valid region."})
        needed = {"host", *(name for name in call.headers if name.startswith("x-amz-"))}
        headers = {name: call.headers[name] for name in {*names.split(";"), *needed}}
        url = f"https://{call.host}{call.target}"
        request = AWSRequest(call.method, url, headers, call.body)
        request.context["timestamp"] = call.headers["x-amz-date"]
        signer = SigV4Auth(Credentials(key, MARK), service, region)
        canonical = signer.canonical_request(request)
        if signer.signature(signer.string_to_sign(request, canonical), request) != signature:
            why = "The request signature we calculated does not match the signature you provided."
            raise Reply(403, {"message": f"{why}\n\nIt should have been\n'{canonical}'"})
        if key.startswith("ASIA") and not self.spend(call.headers["x-amz-security-token"]):
            raise Reply(403, {"message": "The security token included in the request is expired"})
