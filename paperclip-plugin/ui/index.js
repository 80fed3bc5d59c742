// The plugin's pages. Paperclip loads this one file from a blob, so it can import no other of ours.
// Text reaches the page only as React's children, and so never as markup.
import { createElement as h, useEffect, useState } from "react";
import {
  DataTable,
  MetricCard,
  StatusBadge,
  useHostNavigation,
  usePluginAction,
  usePluginData,
  usePluginToast,
} from "@paperclipai/plugin-sdk/ui";

const PLUGIN = "sandlease.sandbox-provider";
const REFRESH_MS = 3000;
const MUTED = "text-sm text-muted-foreground";
const BUTTON = "inline-flex items-center rounded-md border px-3 h-8 text-sm font-medium disabled:opacity-50";
const WIDTHS = { Host: "minmax(0, 2fr)", Sandbox: "minmax(0, 2.5fr)", State: "5.5rem", Health: "minmax(0, 2fr)", _buttons: "11rem" };
const STATES = { held: ["running", "ok"], parked: ["parked", "info"], kept: ["stopped", "warning"] };

/** Calls Paperclip's API, with the viewer's own rights. */
async function api(path, body) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`/api/${path}`, post);
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.error ?? `Paperclip answered ${response.status}`);
  return answer;
}

const ours = (environments) => environments.filter((it) => it.config?.provider === "sandlease" && it.status === "active");
const test = (companyId, environment) => api(`environments/${environment.id}/probe?companyId=${companyId}`, {});
const tested = new Set();

/** The worker's view of a company, kept fresh, with each environment and its problem. */
function useOverview(companyId) {
  const { data, error, refresh } = usePluginData("overview", { companyId });
  const [kept, keep] = useState(null);
  const [listed, setListed] = useState({});
  useEffect(() => {
    const timer = setInterval(() => document.hidden || refresh(), REFRESH_MS);
    return () => clearInterval(timer);
  }, [refresh]);
  useEffect(() => {
    if (data) keep({ companyId, ...data });
  }, [data, companyId]);
  useEffect(() => {
    if (!companyId) return;
    // Saved settings let the worker ask by itself whether an agent is gone.
    const config = `plugins/${PLUGIN}/config`;
    api(`${config}?companyId=${companyId}`)
      .then((saved) => saved || api(config, { companyId, configJson: {} }))
      .catch(() => {});
    api(`companies/${companyId}/environments`).then(
      (all) => setListed({ environments: ours(all) }),
      (failure) => setListed({ failure }),
    );
  }, [companyId]);
  // A worker learns an environment's settings only from a run or a test, and forgets them at a restart.
  useEffect(() => {
    for (const environment of (data && listed.environments) ?? []) {
      const key = `${companyId}/${environment.id}`;
      if (environment.id in data.problems) tested.delete(key);
      else if (!tested.has(key)) {
        tested.add(key);
        test(companyId, environment).then(refresh, refresh);
      }
    }
  }, [data, listed, companyId, refresh]);

  const isReady = kept?.companyId === companyId && listed.environments;
  const health = (it) => ({ ...it, problem: kept.problems[it.id], isKnown: it.id in kept.problems });
  const view = isReady ? { ...kept, environments: listed.environments.map(health) } : null;
  return { view, error: error ?? listed.failure, refresh };
}

function Problem({ children }) {
  return h("p", { role: "alert", className: "text-sm text-destructive" }, children);
}

/** The loading and the error state of every view. */
function loaded({ view, error }, render) {
  if (error) return h(Problem, null, `Sandboxes cannot be shown: ${error.message}. Try sandlease paperclip-install.`);
  return view ? render(view) : h("p", { className: MUTED }, "Loading sandboxes…");
}

function Button({ label, isPrimary, onClick }) {
  const [isBusy, setBusy] = useState(false);
  const toast = usePluginToast();
  async function click(event) {
    // By a double click's second half, another row may have moved under the pointer.
    if (event.detail > 1) return;
    setBusy(true);
    try {
      const title = await onClick();
      if (title) toast({ title, tone: "success" });
    } catch (error) {
      toast({ title: error.message, tone: "error" });
    }
    setBusy(false);
  }
  const className = `${BUTTON} ${isPrimary ? "bg-primary text-primary-foreground" : "hover:bg-accent"}`;
  return h("button", { type: "button", className, disabled: isBusy, onClick: click }, label);
}

const row = (...children) => h("div", { className: "flex flex-wrap items-center gap-2" }, ...children);

function span(time) {
  const minutes = Math.round(Math.abs(Date.parse(time) - Date.now()) / 60000);
  if (minutes < 90) return `${minutes} min`;
  return minutes < 48 * 60 ? `${Math.round(minutes / 60)} h` : `${Math.round(minutes / 1440)} days`;
}

function IssueLink({ item }) {
  const { linkProps } = useHostNavigation();
  if (!item.issue) return "–";
  return h("a", { ...linkProps(`/issues/${encodeURIComponent(item.issue)}`), className: "hover:underline" }, item.issue);
}

/** `columns` maps a header to what its cell shows, and a header that starts with `_` is blank. */
function Table({ rows, empty, columns }) {
  if (!rows.length) return h("p", { className: MUTED }, empty);
  const column = ([key, cell]) => ({
    key,
    header: key.startsWith("_") ? "" : key,
    width: WIDTHS[key],
    render: (_, item) => h("div", { style: { overflowWrap: "anywhere" } }, cell(item)),
  });
  return h(DataTable, { rows, columns: Object.entries(columns).map(column) });
}

const agent = (it) => it.agent ?? "–";
const issue = (item) => h(IssueLink, { item });

function Sandboxes({ rows, refresh, isOnIssue }) {
  const [stop, remove] = [usePluginAction("stop"), usePluginAction("remove")];
  // First, or Paperclip would take the run for failed and start it again. A resumed lease names no run.
  async function cancel(it) {
    const asksIssue = !it.run && it.state === "held" && it.issueId;
    const run = asksIssue ? (await api(`issues/${it.issueId}/active-run`))?.id : it.run;
    return run && api(`heartbeat-runs/${run}/cancel`, {});
  }
  // After a cancellation the sandbox may be gone already, which is no failure.
  async function end(it, action) {
    const { isCancelled, failure } = await cancel(it).then((isCancelled) => ({ isCancelled }), (failure) => ({ failure }));
    await action({ id: it.id }).catch((error) => (isCancelled && /is gone/.test(error.message)) || Promise.reject(error));
    refresh();
    if (failure) throw new Error(`Paperclip did not cancel the run, and may start it again; pause its agent. ${failure.message}`);
  }
  async function onStop(it) {
    const question = `Stop ${it.name}? Paperclip deletes the sandbox of a cancelled run, so the next run starts in a new one.`;
    if (it.isReusable && !window.confirm(question)) return;
    await end(it, stop);
    return `Stopped ${it.name}`;
  }
  async function onRemove(it) {
    if (!window.confirm(`Remove ${it.name}? Its files are deleted, with any work that is only there.`)) return;
    await end(it, remove);
    return `Removed ${it.name}`;
  }
  const state = (it) => {
    const [label, status] = STATES[it.state] ?? [it.state, "pending"];
    const spent = it.spentUsd !== null && h("p", { className: MUTED }, `$${it.spentUsd.toFixed(2)}`);
    return h("div", null, h(StatusBadge, { label, status }), spent);
  };
  return h(Table, {
    rows: rows.toSorted((a, b) => agent(a).localeCompare(agent(b))),
    empty: "No sandboxes. One is made when a run starts.",
    columns: {
      ...(isOnIssue ? {} : { Agent: agent, Issue: issue }),
      Sandbox: (it) => it.name,
      State: state,
      ...(isOnIssue ? {} : { Age: (it) => span(it.createdAt), Expires: (it) => `in ${span(it.expiresAt)}` }),
      _buttons: (it) =>
        row(
          it.state === "held" && h(Button, { label: "Stop", onClick: () => onStop(it) }),
          h(Button, { label: "Remove", onClick: () => onRemove(it) }),
        ),
    },
  });
}

function Requests({ rows, refresh, isOnIssue }) {
  const actions = { approve: usePluginAction("approve"), reject: usePluginAction("reject") };
  async function decide(it, verb) {
    // The worker may not have heard the board's answer, and a rejection there stands.
    const { status } = it.approval ? await api(`approvals/${it.approval}`) : {};
    const isRejected = ["rejected", "cancelled"].includes(status);
    await actions[isRejected ? "reject" : verb]({ id: it.id });
    refresh();
    if (isRejected && verb === "approve") throw new Error(`${it.hosts.join(", ")} was ${status} on the board, and stays closed`);
    // This closes it on the board, and an approval there wakes the agent.
    if (it.approval && !isRejected && status !== "approved") await api(`approvals/${it.approval}/${verb}`, {});
    if (verb === "reject") return "Rejected";
    return it.approval ? `Approved. Paperclip wakes ${agent(it)}.` : "Approved. Comment on the issue to wake its agent.";
  }
  return h(Table, {
    rows,
    empty: "No pending requests. A host that an agent is denied shows here.",
    columns: {
      Host: (it) => h("div", null, it.hosts.join(", "), it.warning && h(Problem, null, it.warning)),
      ...(isOnIssue ? {} : { Agent: agent, Issue: issue }),
      Asked: (it) => `${span(it.at)} ago`,
      _buttons: (it) =>
        row(
          h(Button, { label: "Approve", isPrimary: true, onClick: () => decide(it, "approve") }),
          h(Button, { label: "Reject", onClick: () => decide(it, "reject") }),
        ),
    },
  });
}

function Grants({ rows, refresh }) {
  const revoke = usePluginAction("revoke");
  const onRevoke = (it) => revoke({ id: it.id }).then(refresh).then(() => `Closed ${it.host}`);
  return h(Table, {
    rows,
    empty: "No grants. An approved host stays open to its issue for 24 hours.",
    columns: {
      Host: (it) => it.host,
      Issue: issue,
      Expires: (it) => `in ${span(it.expiresAt)}`,
      _buttons: (it) => h(Button, { label: "Revoke", onClick: () => onRevoke(it) }),
    },
  });
}

function healthOf(environments) {
  if (!environments.length) return { label: "not set up", status: "warning" };
  if (environments.some((it) => it.problem)) return { label: "failing", status: "error" };
  return environments.every((it) => it.isKnown) ? { label: "healthy", status: "ok" } : { label: "not tested", status: "pending" };
}

function Environments({ rows, refresh, companyId }) {
  async function onTest(it) {
    const { ok, summary } = await test(companyId, it).finally(refresh);
    if (!ok) throw new Error(summary);
    return `${it.name} works`;
  }
  return h(Table, {
    rows,
    empty: "No environment uses sandlease. Make one under Settings, Plugins, sandlease.",
    columns: {
      Environment: (it) => it.name,
      Backend: (it) => it.config.backend ?? "local",
      Health: (it) => h("div", null, h(StatusBadge, healthOf([it])), it.problem && h(Problem, null, it.problem)),
      _buttons: (it) => h(Button, { label: "Test", onClick: () => onTest(it) }),
    },
  });
}

const section = (title, ...children) =>
  h("section", { className: "space-y-2", "aria-label": title }, h("h2", { className: "text-sm font-semibold" }, title), ...children);

export function Page({ context: { companyId } }) {
  const overview = useOverview(companyId);
  const { refresh } = overview;
  const columns = { When: (it) => `${span(it.at)} ago`, What: (it) => it.action, Host: (it) => it.host, Agent: agent, Issue: issue };
  return h(
    "div",
    { className: "space-y-6" },
    h("h1", { className: "text-xl font-bold" }, "Sandboxes"),
    loaded(overview, (view) =>
      h(
        "div",
        { className: "space-y-6" },
        section("Pending requests", h(Requests, { rows: view.requests, refresh })),
        section("Sandboxes by agent", h(Sandboxes, { rows: view.sandboxes, refresh })),
        section("Grants", h(Grants, { rows: view.grants, refresh })),
        section("Environments", h(Environments, { rows: view.environments, refresh, companyId })),
        section("Recent activity", h(Table, { rows: view.audit, empty: "No requests or decisions yet.", columns })),
      ),
    ),
  );
}

export function SidebarLink() {
  const { linkProps } = useHostNavigation();
  const className = "flex items-center gap-2.5 mx-2 rounded-lg px-2 py-1.5 text-(length:--text-compact) font-medium text-foreground/80 hover:bg-accent/50";
  const icon = { viewBox: "0 0 24 24", className: "h-4 w-4 shrink-0", fill: "none", stroke: "currentColor", strokeWidth: 2, strokeLinejoin: "round" };
  const box = h("svg", { ...icon, "aria-hidden": true }, h("path", { d: "M12 2 3 7v10l9 5 9-5V7zM3 7l9 5 9-5M12 12v10" }));
  return h("a", { ...linkProps("/sandboxes"), className }, box, "Sandboxes");
}

export function Widget({ context: { companyId } }) {
  const { linkProps } = useHostNavigation();
  const title = h("a", { ...linkProps("/sandboxes"), className: "text-sm font-semibold hover:underline" }, "Sandboxes");
  const body = (view) =>
    h(
      "div",
      { className: "space-y-3" },
      h(StatusBadge, healthOf(view.environments)),
      h(
        "div",
        { className: "grid grid-cols-2 gap-3" },
        h(MetricCard, { label: "Running", value: view.sandboxes.filter((it) => it.state === "held").length }),
        h(MetricCard, { label: "Pending requests", value: view.requests.length }),
      ),
    );
  return h("div", { className: "space-y-3" }, title, loaded(useOverview(companyId), body));
}

export function IssuePanel({ context: { companyId, entityId } }) {
  const overview = useOverview(companyId);
  const panel = (view) => {
    const [sandboxes, requests] = [view.sandboxes, view.requests].map((all) => all.filter((it) => it.issueId === entityId));
    if (!sandboxes.length && !requests.length) return h("p", { className: MUTED }, "No sandbox, and no pending requests.");
    const common = { refresh: overview.refresh, isOnIssue: true };
    return h(
      "div",
      { className: "space-y-3" },
      requests.length > 0 && h(Requests, { rows: requests, ...common }),
      sandboxes.length > 0 && h(Sandboxes, { rows: sandboxes, ...common }),
    );
  };
  return section("Sandbox", loaded(overview, panel));
}

/** Names the agents that would run on the server itself. */
function Unsandboxed({ companyId }) {
  const [found, setFound] = useState({});
  useEffect(() => {
    const lists = ["agents", "environments"].map((kind) => api(`companies/${companyId}/${kind}`));
    Promise.all([...lists, api("instance/settings").catch(() => ({}))]).then(
      ([agents, environments, { defaultEnvironmentId }]) => {
        const sandboxes = environments.filter((it) => it.driver === "sandbox").map((it) => it.id);
        const isOutside = (it) => it.status !== "terminated" && !sandboxes.includes(it.defaultEnvironmentId ?? defaultEnvironmentId);
        setFound({ names: agents.filter(isOutside).map((it) => it.name) });
      },
      (error) => setFound({ error }),
    );
  }, [companyId]);
  if (found.error) return h(Problem, null, found.error.message);
  if (!found.names) return h("p", { className: MUTED }, "Loading agents…");
  if (!found.names.length) return h("p", { className: MUTED }, "No agent runs outside a sandbox.");
  return h(Problem, null, `These agents run outside any sandbox: ${found.names.join(", ")}. Choose an environment in each one's settings.`);
}

function NewEnvironment({ companyId }) {
  const [form, setForm] = useState({ name: "Sandbox", backend: "local", image: "", hosts: "" });
  const allowHosts = form.hosts.split(/[\s,]+/).filter(Boolean);
  const image = form.backend === "local" ? undefined : form.image;
  const config = { provider: "sandlease", backend: form.backend, image, allowHosts, boardUrl: window.location.origin };
  async function create() {
    const environment = { name: form.name, driver: "sandbox", config };
    const { ok, summary } = await api(`companies/${companyId}/environments/probe-config`, environment);
    if (!ok) throw new Error(summary);
    await api(`companies/${companyId}/environments`, environment);
    window.location.reload();
  }
  const field = (label, key, tag, more, ...options) => {
    const onChange = (event) => setForm({ ...form, [key]: event.target.value });
    const className = "block w-full rounded-md border bg-background px-2 h-8 text-sm";
    return h("label", { className: "block text-sm space-y-1" }, label, h(tag, { value: form[key], onChange, className, ...more }, ...options));
  };
  return h(
    "div",
    { className: "space-y-3 max-w-lg" },
    field("Name", "name", "input"),
    field("Backend", "backend", "select", {}, ...["local", "docker", "kubernetes"].map((it) => h("option", null, it))),
    image !== undefined && field("Image", "image", "input", { placeholder: "node:22" }),
    field("Allowed hosts", "hosts", "input", { placeholder: "@npm, example.com" }),
    h("pre", { className: "rounded-md border p-3 text-xs overflow-x-auto" }, JSON.stringify(config, null, 2)),
    h(Button, { label: "Test and create", isPrimary: true, onClick: create }),
    h("p", { className: MUTED }, "For ShoreGuard, boxd or a board token, use the form under Settings, Environments."),
  );
}

export function Settings({ context: { companyId } }) {
  const overview = useOverview(companyId);
  return loaded(overview, (view) =>
    h(
      "div",
      { className: "space-y-6" },
      section("Environments", h(Environments, { rows: view.environments, refresh: overview.refresh, companyId })),
      section("Agents", h(Unsandboxed, { companyId })),
      section("New environment", h(NewEnvironment, { companyId })),
    ),
  );
}
