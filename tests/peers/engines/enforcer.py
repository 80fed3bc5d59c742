"""Stands in for a network plugin: drops the packets of pods that policies close.

In the namespace `ignored`, it enforces ingress alone.

Usage: enforcer.py SERVER CERTIFICATE
"""

import contextlib
import http.client
import json
import ssl
import subprocess
import sys
import time
import urllib.request
from typing import Any

RULES = """table ip policies {
    set Egress { type ipv4_addr; }
    set Ingress { type ipv4_addr; }
    chain forward {
        type filter hook forward priority 0;
        ct state established accept
        ip saddr @Egress drop
        ip daddr @Ingress drop
    }
}"""
CONTEXT = ssl.create_default_context(cafile=sys.argv[2])


def get(path: str) -> Any:
    request = urllib.request.Request(sys.argv[1] + path, headers={"Authorization": "Bearer admin"})
    return urllib.request.urlopen(request, context=CONTEXT)


def is_denied(meta: dict[str, Any], way: str) -> bool:
    path = f"/apis/networking.k8s.io/v1/namespaces/{meta['namespace']}/networkpolicies"
    rules = [
        spec.get(way.lower())
        for spec in (each["spec"] for each in json.load(get(path))["items"])
        if way in spec["policyTypes"]
        and spec["podSelector"].get("matchLabels", {}).items() <= meta.get("labels", {}).items()
    ]
    return (meta["namespace"], way) != ("ignored", "Egress") and bool(rules) and not any(rules)


subprocess.run(["nft", "--file", "-"], input=RULES, text=True, check=True)
seen: set[str] = set()
while True:
    with contextlib.suppress(OSError, http.client.HTTPException):
        for line in get("/api/v1/pods?watch=true"):
            pod = json.loads(line)["object"]
            address = pod["status"].get("podIP") if pod["kind"] == "Pod" else None
            if address and pod["metadata"]["uid"] not in seen:
                for way in "Ingress", "Egress":
                    verb = "add" if is_denied(pod["metadata"], way) else "delete"
                    command = f"{verb} element ip policies {way} {{ {address} }}"
                    subprocess.run(["nft", command], check=False, stderr=subprocess.DEVNULL)
                seen.add(pod["metadata"]["uid"])
    time.sleep(0.2)
