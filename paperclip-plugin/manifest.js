// Paperclip builds an environment's settings form from `configSchema`.
const field = (type, more) => (title, description) => ({ type, title, description, ...more });
const text = field("string");
const secret = field("string", { format: "secret-ref" });
const list = field("array", { items: { type: "string" } });
const flag = field("boolean", { default: false });

const folded = (group, fields) =>
  Object.fromEntries(
    Object.entries(fields).map(([key, it]) => [key, { ...it, "x-paperclip-advanced": true, "x-paperclip-group": group }]),
  );

const properties = {
  backend: {
    ...text("Backend", "Where sandboxes are made. Each has its settings under Advanced options."),
    enum: ["local", "docker", "kubernetes", "shoreguard", "boxd"],
    default: "local",
  },
  image: text("Image", "Needed for Docker and Kubernetes. It must have Node, as node:22 does."),
  allowHosts: list("Allowed hosts", "Hosts, or presets such as @npm, beside the model API."),
  maxBudgetUsd: field("number")("Cap ($)", "The most that one run may spend with Anthropic's or OpenAI's key. Default: 25."),
  boardUrl: text("Board URL", "This Paperclip's URL. With it, approving a denied host wakes the agent."),
  ...folded("All backends", {
    boardToken: secret("Board token", "A board API key, unless Paperclip runs in local_trusted mode."),
    budget: text("Budget", "One that all its runs draw on. Make it with sandlease budget."),
    reuseLease: flag("Reuse sandboxes", "Keep a sandbox for the next run. Needs isolated workspaces."),
    timeoutMs: {
      ...field("number")("Time limit (ms)", "For getting a sandbox, and for a command with no limit of its own."),
      default: 300000,
    },
    env: {
      ...field("object")("Variables", "For every command, and shown in clear."),
      properties: { ANTHROPIC_BASE_URL: text("Model API", "Its URL, in place of Anthropic's.") },
      additionalProperties: { type: "string" },
    },
    stateDir: text("State folder", "Where leases are kept. Default: ~/.local/state/sandlease."),
    companyName: text("Company name", "The readable part of sandbox names."),
    namePrefix: text("Name prefix", "What sandbox names start with. Default: pc."),
    owner: text("Owner label", "Default: the id of the state folder's store."),
  }),
  ...folded("Local, Docker and Kubernetes", {
    denyHosts: list("Denied hosts", "Hosts that no approval opens."),
    memory: text("Memory limit", "Such as 4G."),
    cpus: field("number")("CPU limit", "A whole number."),
  }),
  ...folded("Local and Docker", {
    claudePath: text("Claude Code", "Its executable, in place of the one that is found."),
    codex: text("Codex", "Its executable, in place of the one that is found."),
    nodePath: text("Node", "Its executable, in place of the system's."),
  }),
  ...folded("Docker", { dockerHost: text("Docker host", "The engine's address, as in DOCKER_HOST.") }),
  ...folded("Kubernetes", {
    kubeconfig: text("Kubeconfig", "Its path. Default: ~/.kube/config."),
    context: text("Context", "In place of the current one."),
    namespace: text("Namespace", "In place of the context's."),
    runtimeClass: text("Runtime class", "Such as gvisor."),
    nodeSelector: list("Node selector", "Each as KEY=VALUE."),
    tolerations: list("Tolerations", "Each as KEY=VALUE:EFFECT."),
    imagePullSecrets: list("Pull secrets", "Their names."),
  }),
  ...folded("ShoreGuard", {
    shoreguardUrl: text("ShoreGuard URL", "The server."),
    shoreguardApiKey: secret("ShoreGuard key", "A key with the operator role."),
    gateway: text("Gateway", "The gateway's name."),
    sandboxImage: text("Sandbox image", "The same as Image, under the ShoreGuard adapter's name."),
    providers: list("OpenShell providers", "Those whose credentials a sandbox gets."),
    gpu: flag("GPU", "Only before OpenShell 0.0.69."),
  }),
  ...folded("boxd", {
    apiKey: secret("boxd key", "The API key."),
    boxdUrl: text("boxd URL", "A region's endpoint, in place of the home one."),
    org: text("Org", "The key's org."),
    snapshot: text("Snapshot", "What machines start from."),
    vcpu: field("number")("vCPUs", "1, 2, 4 or 8. A snapshot has a size of its own."),
  }),
};

const slot = (type, exportName, more) => ({ type, id: type, displayName: "Sandboxes", exportName, ...more });

export default {
  id: "sandlease.sandbox-provider",
  apiVersion: 1,
  version: "0.2.0",
  displayName: "sandlease",
  description: "Runs agents in leased sandboxes: bubblewrap on this machine, Docker, Kubernetes, ShoreGuard or boxd.",
  author: "The sandlease developers",
  categories: ["automation"],
  capabilities: [
    "environment.drivers.register",
    "events.subscribe",
    "agents.read",
    "companies.read",
    "issues.read",
    "issue.comments.create",
    "plugin.state.read",
    "plugin.state.write",
    "instance.settings.register",
    "ui.dashboardWidget.register",
    "ui.detailTab.register",
    "ui.page.register",
    "ui.sidebar.register",
  ],
  entrypoints: { worker: "./worker.js", ui: "./ui" },
  ui: {
    slots: [
      slot("page", "Page", { routePath: "sandboxes" }),
      slot("sidebar", "SidebarLink"),
      slot("dashboardWidget", "Widget"),
      slot("taskDetailView", "IssuePanel", { entityTypes: ["issue"] }),
      slot("settingsPage", "Settings"),
    ],
  },
  environmentDrivers: [
    {
      driverKey: "sandlease",
      kind: "sandbox_provider",
      displayName: "sandlease",
      configSchema: { type: "object", properties },
      sandboxCapabilities: { reusableLeases: true, incrementalSessionOutput: true },
    },
  ],
};
