# An image for agents on OpenShell, Docker, Podman and Kubernetes. Start from your project's own:
#   docker build -f Containerfile --build-arg BASE=rust:1 -t agent .
# The base must have glibc, so no Alpine. It must be Debian or Ubuntu, or already have bash, Perl,
# git, GNU tar, iproute2 and useradd.
ARG BASE=debian:bookworm-slim
ARG NODE=node:22-bookworm-slim

FROM ${NODE} AS agents
ARG CLAUDE_VERSION=latest
# The package holds one native program, so the final image needs no Node. Since version 12,
# npm does not run the script that puts it in place.
RUN npm install --prefix /opt/claude "@anthropic-ai/claude-code@${CLAUDE_VERSION}" \
    && node /opt/claude/node_modules/@anthropic-ai/claude-code/install.cjs \
    && mkdir /agents && cp -L /opt/claude/node_modules/.bin/claude /agents/claude
# Codex adds 360 MB, so it comes only with --build-arg CODEX_VERSION=latest.
ARG CODEX_VERSION=
RUN [ -z "${CODEX_VERSION}" ] || { npm install --prefix /opt/codex "@openai/codex@${CODEX_VERSION}" \
    && cp /opt/codex/node_modules/@openai/codex-linux-*/vendor/*/bin/codex* /agents; }

FROM ${BASE}
USER root
# OpenShell needs `ip` to give a sandbox its network.
RUN for tool in bash perl git tar curl ip; do command -v "$tool" > /dev/null || missing=1; done; \
    if [ -n "$missing" ]; then \
        apt-get update \
        && apt-get install -y --no-install-recommends bash ca-certificates curl git iproute2 perl tar \
        && rm -rf /var/lib/apt/lists/*; \
    fi
# The base may have a user 1000 of its own.
RUN if ! id sandbox > /dev/null 2>&1; then \
        groupadd --non-unique --gid 1000 sandbox \
        && useradd --non-unique --uid 1000 --gid sandbox --home-dir /sandbox --shell /bin/bash sandbox; \
    fi \
    && install -d -o sandbox -g sandbox /sandbox
# OpenShell's policy, with no network rules: each run sets its own.
RUN mkdir -p /etc/openshell && printf '%s\n' \
    'version: 1' \
    'filesystem_policy:' \
    '  include_workdir: true' \
    '  read_only: [/usr, /lib, /opt, /proc, /dev/random, /dev/urandom, /dev/zero, /etc, /var/log]' \
    '  read_write: [/sandbox, /tmp, /dev/null]' \
    'landlock: {compatibility: best_effort}' \
    'process: {run_as_user: sandbox, run_as_group: sandbox}' > /etc/openshell/policy.yaml
# OpenShell clears the image's variables and starts a login shell, in which only /sandbox is writable.
RUN { export -p | grep -viE '^export ([a-z]*_proxy|home|hostname|gopath|(old)?pwd|shlvl)='; \
      echo 'export CARGO_HOME=/sandbox/.cargo'; } > /etc/profile.d/image.sh
COPY --from=agents /agents/ /usr/local/bin/
RUN claude --version
# By default OpenShell takes up to 10 seconds to load a host, and as long to report a denied one.
ENV OPENSHELL_POLICY_POLL_INTERVAL_SECS=1 OPENSHELL_DENIAL_FLUSH_INTERVAL_SECS=1
# Name the base's own user here if its tools are that user's. Kubernetes needs a number.
ARG RUN_AS=sandbox
USER ${RUN_AS}
WORKDIR /sandbox
CMD ["/bin/bash"]
