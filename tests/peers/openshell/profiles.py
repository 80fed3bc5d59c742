"""Provider profiles: the hosts that a type of credential is for."""

from shoreguard.client._proto import datamodel_pb2 as dm
from shoreguard.client._proto import sandbox_pb2 as sb

from .settings import SETTINGS

PROFILES = {
    "claude-code": ["api.anthropic.com", "statsig.anthropic.com", "sentry.io"],
    "github": ["api.github.com", "github.com"],
    "pypi": ["pypi.org"],
}
ALIASES = {"claude": "claude-code", "gh": "github"}


def hosts_of(provider: dm.Provider) -> list[str]:
    return PROFILES.get(ALIASES.get(provider.type, provider.type), [])


def credentials(providers: list[dm.Provider]) -> dict[str, str]:
    """One credential that is bound to no host costs a sandbox all of them."""
    if SETTINGS.is_at_least(0, 0, 103) and not all(map(hosts_of, providers)):
        return {}
    return {key: each.credentials[key] for each in providers for key in each.credentials}


def _endpoint(host: str) -> sb.NetworkEndpoint:
    if host == "pypi.org":
        return sb.NetworkEndpoint(host=host, port=443)
    protocol = "graphql" if host == "api.github.com" else "rest"
    return sb.NetworkEndpoint(
        host=host, port=443, protocol=protocol, access="read-only", enforcement="enforce"
    )


def rules(providers: list[dm.Provider]) -> dict[str, sb.NetworkPolicyRule]:
    return {
        f"_provider_{each.metadata.name}": sb.NetworkPolicyRule(
            name=f"_provider_{each.metadata.name}",
            endpoints=[_endpoint(host) for host in hosts_of(each)],
            binaries=[sb.NetworkBinary(path="/usr/local/bin/claude")],
        )
        for each in providers
    }
