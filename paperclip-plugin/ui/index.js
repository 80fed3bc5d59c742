// The plugin's pages. Paperclip loads this one file from a blob, so it can import no other of ours.
// Text reaches the page only as React's children, and so never as markup.
import { createElement as h, useEffect, useRef, useState } from "react";
import {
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
const STATES = { held: ["running", "ok"], parked: ["parked", "info"], kept: ["stopped", "warning"] };
const TONES = { running: "info", success: "ok" };
const ENDINGS = { interrupted: "stopped", max_budget: "out of money", run_failed: "failed" };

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

/** Paperclip's own environments, agents and default environment, read again at each change of `tick`. */
function useLists(companyId, tick) {
  const [lists, setLists] = useState({});
  useEffect(() => {
    if (!companyId) return;
    const asked = ["environments", "agents"].map((kind) => api(`companies/${companyId}/${kind}`));
    Promise.all([...asked, api("instance/settings").catch(() => ({}))]).then(
      ([all, agents, { defaultEnvironmentId }]) => setLists({ all, agents, defaultEnvironmentId }),
      (failure) => setLists({ failure }),
    );
  }, [companyId, tick]);
  return lists;
}

/** An environment with its health, which counts only if it was tested since its last edit. */
function withHealth(environment, { problems, tests }) {
  const last = tests[environment.id];
  const isKnown = Boolean(last) && Date.parse(last.at) >= Date.parse(environment.updatedAt);
  return { ...environment, isKnown, problem: isKnown && problems[environment.id], lacksAcp: isKnown && last.hasAcp === false };
}

/** The worker's view of a company, kept fresh. With an issue, it has only that one's runs. */
function useOverview(companyId, issueId) {
  const { data, error, refresh } = usePluginData("overview", { companyId, issueId });
  const [kept, keep] = useState(null);
  const lists = useLists(companyId, kept);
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
  }, [companyId]);
  const isReady = kept?.companyId === companyId && lists.all;
  const view = isReady ? { ...kept, ...lists, environments: ours(lists.all).map((it) => withHealth(it, kept)) } : null;
  // A worker learns an environment's settings only from a run or a test, and forgets them at a restart.
  useEffect(() => {
    for (const environment of view?.environments ?? []) {
      const key = `${companyId}/${environment.id}/${environment.updatedAt}`;
      if (environment.isKnown) tested.delete(key);
      else if (!tested.has(key)) {
        tested.add(key);
        test(companyId, environment).then(refresh, refresh);
      }
    }
  });
  return { view, error: error ?? lists.failure, refresh };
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

const row = (...children) => h("div", { className: "flex items-center gap-2" }, ...children);

function span(time) {
  const minutes = Math.round(Math.abs(Date.parse(time) - Date.now()) / 60000);
  if (minutes < 90) return `${minutes} min`;
  return minutes < 48 * 60 ? `${Math.round(minutes / 60)} h` : `${Math.round(minutes / 1440)} days`;
}

function IssueLink({ item }) {
  const { linkProps } = useHostNavigation();
  if (!item.issue) return "–";
  return h("a", { ...linkProps(`/issues/${encodeURIComponent(item.issue)}`), className: "hover:underline whitespace-nowrap" }, item.issue);
}

/**
 * `columns` maps a header to what its cell shows, and a header that starts with `_` is blank. An
 * issue's panel can be too narrow for columns, so there each row is a line that wraps.
 */
function Table({ rows, empty, columns, isOnIssue }) {
  if (!rows.length) return empty ? h("p", { className: MUTED }, empty) : null;
  // Buttons stay in view when long names make the table scroll.
  const pinned = (key) => (key === "_buttons" && !isOnIssue ? " sticky right-0 bg-background" : "");
  const cells = (tag, className, content) =>
    Object.entries(columns).map(([key, cell]) => h(tag, { key, className: className + pinned(key) }, content(key, cell)));
  const frame = (...children) => h("div", { className: "rounded-md border overflow-x-auto text-sm" }, ...children);
  if (isOnIssue) {
    const className = "flex flex-wrap items-center justify-between gap-2 px-3 py-2";
    return frame(rows.map((it) => h("div", { key: it.id, className }, cells("div", "", (_, cell) => cell(it)))));
  }
  const head = cells("th", "px-3 py-2 text-left text-xs font-medium uppercase text-muted-foreground", (key) => (key.startsWith("_") ? "" : key));
  const body = rows.map((it) => h("tr", { key: it.id, className: "border-t" }, cells("td", "px-3 py-2", (_, cell) => cell(it))));
  return frame(h("table", { className: "w-full" }, h("thead", null, h("tr", null, head)), h("tbody", null, body)));
}

const whole = (text) => h("span", { className: "whitespace-nowrap" }, text);
const ago = (it) => whole(`${span(it.at)} ago`);
const expiry = (it) => whole(`in ${span(it.expiresAt)}`);
const dollars = (usd) => (usd === null ? "not metered" : `$${usd.toFixed(usd > 0 && usd < 0.1 ? 3 : 2)}`);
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
    return h(StatusBadge, { label, status });
  };
  return h(Table, {
    // One that runs for no agent is a test's, and gone in seconds.
    rows: rows.filter((it) => it.agent || it.state !== "held").toSorted((a, b) => agent(a).localeCompare(agent(b))),
    isOnIssue,
    empty: !isOnIssue && "No sandboxes. One is made when a run starts.",
    columns: {
      ...(isOnIssue ? {} : { Agent: agent, Issue: issue }),
      Sandbox: (it) => whole(it.name),
      State: state,
      ...(isOnIssue ? {} : { Age: (it) => whole(span(it.createdAt)), Expires: expiry }),
      _buttons: (it) =>
        row(
          it.state === "held" && h(Button, { label: "Stop", onClick: () => onStop(it) }),
          h(Button, { label: "Remove", onClick: () => onRemove(it) }),
        ),
    },
  });
}

/** Paperclip wakes no agent that is paused, or whose issue is closed, and says nothing of that. */
async function hasLiveRun(issueId, tries) {
  if (!issueId) return false;
  if ((await api(`issues/${issueId}/live-runs`)).length) return true;
  return tries > 1 && new Promise((resolve) => setTimeout(resolve, 500)).then(() => hasLiveRun(issueId, tries - 1));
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
    const isAtWork = await hasLiveRun(it.issueId, it.approval ? 5 : 1);
    return isAtWork ? "Approved. A run on this issue can use it now." : "Approved. No run has started; comment on the issue to wake its agent.";
  }
  return h(Table, {
    rows,
    isOnIssue,
    empty: !isOnIssue && "No pending requests. A host that an agent is denied shows here.",
    columns: {
      Host: (it) => h("div", null, it.hosts.join(", "), it.warning && h(Problem, null, it.warning)),
      ...(isOnIssue ? {} : { Agent: agent, Issue: issue }),
      Asked: ago,
      _buttons: (it) =>
        row(
          h(Button, { label: "Approve", isPrimary: true, onClick: () => decide(it, "approve") }),
          h(Button, { label: "Reject", onClick: () => decide(it, "reject") }),
        ),
    },
  });
}

function Runs({ view: { runs, agents, spentUsd }, isOnIssue }) {
  const name = (it) => agents.find(({ id }) => id === it.agentId)?.name ?? "–";
  const status = (it) => h(StatusBadge, { label: ENDINGS[it.errorKind] ?? it.status, status: TONES[it.status] ?? "warning" });
  const columns = { Started: ago, Agent: name, ...(isOnIssue ? {} : { Issue: issue }), Status: status, Cost: (it) => dollars(it.costUsd) };
  return h(
    "div",
    { className: "space-y-2" },
    h(Table, { rows: runs.slice(0, isOnIssue ? 3 : 10), columns, isOnIssue }),
    h("p", { className: MUTED }, runs.length ? `${dollars(spentUsd)} spent in the last 7 days.` : "No runs in the last 7 days."),
  );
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
      Expires: expiry,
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
  const columns = { When: ago, What: (it) => it.action, Host: (it) => it.host, Agent: agent, Issue: issue };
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
        section("Runs", h(Runs, { view })),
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
  const overview = useOverview(companyId, entityId);
  const own = (all = []) => all.filter((it) => it.issueId === entityId);
  // Paperclip opens an issue at its last comment, and the panel is above the first.
  const top = useRef(null);
  const hasRequests = own(overview.view?.requests).length > 0;
  useEffect(() => {
    if (hasRequests) top.current.scrollIntoView({ block: "center" });
  }, [hasRequests]);
  const common = { refresh: overview.refresh, isOnIssue: true };
  const panel = (view) =>
    h(
      "div",
      { className: "space-y-3" },
      h("div", { ref: top }, h(Requests, { rows: own(view.requests), ...common })),
      h(Sandboxes, { rows: own(view.sandboxes), ...common }),
      h(Runs, { view, isOnIssue: true }),
    );
  return section("Sandbox", loaded(overview, panel));
}

/** Names the agents that would run on the server itself, or not at all. */
function Agents({ view: { agents, all, environments, defaultEnvironmentId } }) {
  const place = (it) => it.defaultEnvironmentId ?? defaultEnvironmentId;
  const isOutside = (it) => !all.some(({ id, driver }) => id === place(it) && driver === "sandbox");
  const needsAcp = ({ adapterType, adapterConfig: own }) => adapterType === "claude_local" && own?.engine !== "cli" && !own?.agentCommand;
  const lacksAcp = (it) => needsAcp(it) && environments.some(({ id, lacksAcp }) => id === place(it) && lacksAcp);
  const names = (isSo) => agents.filter((it) => it.status !== "terminated" && isSo(it)).map((it) => it.name).join(", ");
  const [outside, stuck] = [names(isOutside), names(lacksAcp)];
  return h(
    "div",
    { className: "space-y-2" },
    outside
      ? h(Problem, null, `These agents run outside any sandbox: ${outside}. Choose an environment in each one's settings.`)
      : h("p", { className: MUTED }, "No agent runs outside a sandbox."),
    stuck && h(Problem, null, `These agents use the ACP engine, and their sandbox lacks claude-agent-acp: ${stuck}. Install it there, or set their engine to cli.`),
  );
}

function NewEnvironment({ companyId }) {
  const [form, setForm] = useState({ name: "Sandbox", backend: "local", image: "", hosts: "", maxBudgetUsd: "", budget: "" });
  const [isTried, setTried] = useState(false);
  const allowHosts = form.hosts.split(/[\s,]+/).filter(Boolean);
  const image = form.backend === "local" ? undefined : form.image;
  const money = { maxBudgetUsd: form.maxBudgetUsd ? Number(form.maxBudgetUsd) : undefined, budget: form.budget.trim() || undefined };
  const config = { provider: "sandlease", backend: form.backend, image, allowHosts, ...money, boardUrl: window.location.origin };
  const problems = { name: !form.name.trim() && "Give the environment a name.", image: image?.trim() === "" && "Name an image that has Node." };
  async function create() {
    setTried(true);
    if (problems.name || problems.image) return;
    const environment = { name: form.name.trim(), driver: "sandbox", config };
    const { ok, summary } = await api(`companies/${companyId}/environments/probe-config`, environment);
    if (!ok) throw new Error(summary);
    await api(`companies/${companyId}/environments`, environment);
    window.location.reload();
  }
  const field = (label, key, tag, more, ...options) => {
    const onChange = (event) => setForm({ ...form, [key]: event.target.value });
    const className = "block w-full rounded-md border bg-background px-2 h-8 text-sm";
    const problem = isTried && problems[key];
    const input = h(tag, { value: form[key], onChange, className, "aria-invalid": Boolean(problem), ...more }, ...options);
    return h("label", { className: "block text-sm space-y-1" }, label, input, problem && h(Problem, null, problem));
  };
  return h(
    "div",
    { className: "space-y-3 max-w-lg" },
    field("Name", "name", "input"),
    field("Backend", "backend", "select", {}, ...["local", "docker", "kubernetes"].map((it) => h("option", null, it))),
    image !== undefined && field("Image", "image", "input", { placeholder: "node:22" }),
    field("Allowed hosts", "hosts", "input", { placeholder: "@npm, example.com" }),
    field("Cap for each run ($)", "maxBudgetUsd", "input", { type: "number", placeholder: "25" }),
    field("Budget", "budget", "input", { placeholder: "One made with sandlease budget" }),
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
      section("Agents", h(Agents, { view })),
      section("New environment", h(NewEnvironment, { companyId })),
    ),
  );
}
