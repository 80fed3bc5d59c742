// Paperclip builds an environment's settings form from `configSchema`.
const field = (type, more) => (title, description) => ({ type, title, description, ...more });
const text = field("string");
const secret = field("string", { format: "secret-ref" });
const list = field("array", { items: { type: "string" } });
const flag = field("boolean", { default: false });

const properties = {
  backend: {
    ...text("Backend", "Where sandboxes are made."),
    enum: ["local", "docker", "kubernetes", "shoreguard", "boxd"],
    default: "local",
  },
  reuseLease: flag("Reuse sandboxes", "Keep a sandbox for the next run. Needs isolated workspaces."),
  timeoutMs: {
    ...field("number")("Time limit (ms)", "For getting a sandbox, and for a command with no limit of its own."),
    default: 300000,
  },
  allowHosts: list("Allowed hosts", "Hosts, or presets such as @npm, beside the model API."),
  denyHosts: list("Denied hosts", "Local: hosts that no approval opens."),
  boardUrl: text("Board URL", "This Paperclip's URL. Requests for other hosts are filed on its board."),
  boardToken: secret("Board token", "A board API key, unless Paperclip runs in local_trusted mode."),
  env: {
    ...field("object")("Variables", "For every command, and shown in clear."),
    properties: { ANTHROPIC_BASE_URL: text("Model API", "Its URL, in place of Anthropic's.") },
    additionalProperties: { type: "string" },
  },
  stateDir: text("State folder", "Where leases are kept. Default: ~/.local/state/sandlease."),
  claudePath: text("Claude Code", "Local: its executable, in place of the one that is found."),
  nodePath: text("Node", "Local: its executable, in place of the system's."),
  companyName: text("Company name", "The readable part of sandbox names."),
  namePrefix: text("Name prefix", "What sandbox names start with. Default: pc."),
  owner: text("Owner label", "Default: the id of the state folder's store."),
  image: text("Image", "Docker and Kubernetes: what sandboxes start from. It needs Node."),
  memory: text("Memory limit", "Local, Docker and Kubernetes: such as 4G."),
  cpus: field("number")("CPU limit", "Local, Docker and Kubernetes."),
  dockerHost: text("Docker host", "Docker: the engine's address, as in DOCKER_HOST."),
  kubeconfig: text("Kubeconfig", "Kubernetes: its path. Default: ~/.kube/config, or the pod's own account."),
  context: text("Context", "Kubernetes: in place of the current one."),
  namespace: text("Namespace", "Kubernetes: in place of the context's."),
  runtimeClass: text("Runtime class", "Kubernetes: such as gvisor."),
  nodeSelector: list("Node selector", "Kubernetes: each as KEY=VALUE."),
  tolerations: list("Tolerations", "Kubernetes: each as KEY=VALUE:EFFECT."),
  imagePullSecrets: list("Pull secrets", "Kubernetes: their names."),
  shoreguardUrl: text("ShoreGuard URL", "ShoreGuard: the server."),
  shoreguardApiKey: secret("ShoreGuard key", "ShoreGuard: a key with the operator role."),
  gateway: text("Gateway", "ShoreGuard: the gateway's name."),
  sandboxImage: text("Image", "ShoreGuard: the image, in place of the gateway's default."),
  providers: list("OpenShell providers", "ShoreGuard: those whose credentials a sandbox gets."),
  gpu: flag("GPU", "ShoreGuard: whether a sandbox needs one."),
  apiKey: secret("boxd key", "boxd: the API key."),
  boxdUrl: text("boxd URL", "boxd: a region's endpoint, in place of the home one."),
  org: text("Org", "boxd: the key's org."),
  snapshot: text("Snapshot", "boxd: what machines start from."),
  vcpu: field("number")("vCPUs", "boxd: 1, 2, 4 or 8. A snapshot has a size of its own."),
};

export default {
  id: "sandlease.sandbox-provider",
  apiVersion: 1,
  version: "0.1.0",
  displayName: "sandlease",
  description: "Runs agents in leased sandboxes: bubblewrap on this machine, Docker, Kubernetes, ShoreGuard or boxd.",
  author: "The sandlease developers",
  categories: ["automation"],
  capabilities: ["environment.drivers.register"],
  entrypoints: { worker: "./worker.js" },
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
