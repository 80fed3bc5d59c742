//! Files a sandbox's network requests on Paperclip's board, so that people decide where they
//! already do.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use http::{HeaderValue, Method, Request, header};
use sandlease_gate::{Filing, Gatekeeper, Upstream};
use sandlease_sandbox_core::{
    Error, ErrorKind, Result, Route, Sandbox, SecretString,
    approvals::{AccessRequest, Approvals, Decision},
};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

/// Slow enough for ShoreGuard's rate limit with several sandboxes.
const LOOK_EVERY: Duration = Duration::from_secs(3);
const ANSWER_TIME: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 32 << 20;
/// For each run, so that an agent cannot bury the board. More wait for `sandlease approvals`.
const MAX_FILINGS: usize = 20;

/// One company's board on a Paperclip server. Clones share its connections.
#[derive(Clone, Debug)]
pub struct Board {
    server: Arc<Upstream>,
    bearer: Option<HeaderValue>,
    company: String,
}

impl Board {
    /// The board of `company`. The token needs only to file and read approvals, and a server in
    /// `local_trusted` mode needs none.
    ///
    /// # Errors
    /// `InvalidInput` for a malformed URL, token or company id.
    pub fn new(url: &str, token: Option<&SecretString>, company: &str) -> Result<Self> {
        let url = url.trim().trim_end_matches('/');
        let mut route = Route::new("the board", url.strip_suffix("/api").unwrap_or(url))?;
        if let Some(token) = token {
            let bearer = format!("Bearer {}", token.expose_secret().trim());
            route = route.with_credential(header::AUTHORIZATION, &bearer.into())?;
        }
        if !is_id(company) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a company's id has only letters, digits and `-`",
            ));
        }
        let bearer = route.added_headers.pop().map(|(_, value)| value);
        Ok(Self {
            server: Arc::new(Upstream::new(route.upstream, route.uplink)),
            bearer,
            company: company.to_owned(),
        })
    }

    /// Files each of the sandbox's pending requests once, on `issue` if given, and applies the
    /// answers for this run. It outlasts errors and never ends: drop it when the lease does.
    pub async fn follow(
        self,
        gatekeeper: Gatekeeper,
        sandbox: Sandbox,
        issue: Option<String>,
    ) -> Infallible {
        loop {
            let looked = self.look(&gatekeeper, &sandbox, issue.as_deref()).await;
            if let Err(error) = &looked {
                tracing::warn!(sandbox = %sandbox.name, %error, "will ask the board again");
            }
            tokio::time::sleep(LOOK_EVERY * if looked.is_ok() { 1 } else { 3 }).await;
        }
    }

    /// One round of [`follow`](Self::follow). Only one may run for a sandbox at a time.
    ///
    /// # Errors
    /// The first failure of the board, the store or the provider. The other requests are still
    /// dealt with, and calling again is safe.
    pub async fn look(
        &self,
        gatekeeper: &Gatekeeper,
        sandbox: &Sandbox,
        issue: Option<&str>,
    ) -> Result<()> {
        let requests = gatekeeper.pending(sandbox).await?;
        let mut filings = gatekeeper.filings(sandbox).await?;
        let mut looked = Ok(());
        for (request, run) in requests {
            // A service keeps a request from run to run, and an answer was for one of them.
            filings.retain(|it| !(it.request == request.id && it.is_applied && it.run != run));
            if filings.iter().filter(|it| it.run == run).count() < MAX_FILINGS
                && !filings.iter().any(|it| it.request == request.id)
            {
                filings.push(Filing::new(&request.id, run)?);
            }
            if let Some(filing) =
                filings.iter().find(|it| it.request == request.id && !it.is_applied)
            {
                looked = looked
                    .and(self.pursue(gatekeeper, sandbox, issue, &request, filing.clone()).await);
            }
        }
        looked
    }

    async fn pursue(
        &self,
        gatekeeper: &Gatekeeper,
        sandbox: &Sandbox,
        issue: Option<&str>,
        request: &AccessRequest,
        mut filing: Filing,
    ) -> Result<()> {
        let save = |filing: &Filing| gatekeeper.save_filing(sandbox, filing.clone());
        let Some(approval) = &filing.approval else {
            save(&filing).await?;
            filing.approval = Some(self.file(sandbox, issue, request, &filing.mark).await?);
            return save(&filing).await;
        };
        let answer = self.call(Method::GET, &format!("approvals/{approval}"), None).await?;
        let decision = match answer["status"].as_str() {
            Some("approved")
                if answer["payload"]["hosts"] == json!(shown_hosts(request))
                    && answer["payload"]["title"] == title(request) =>
            {
                Decision::Approve
            }
            // What the person saw was edited or hidden, so it is not a word on our request.
            Some("approved") => Decision::Reject {
                reason: "the board did not show it as it was filed; use `sandlease approvals`"
                    .into(),
            },
            Some("rejected" | "cancelled") => {
                let note = answer["decisionNote"].as_str().unwrap_or("on the board");
                Decision::Reject { reason: note.chars().take(500).collect() }
            }
            _ => return Ok(()),
        };
        gatekeeper.decide(sandbox, &request.id, &decision).await?;
        // Applied once, so that a later revocation stands.
        filing.is_applied = true;
        save(&filing).await
    }

    /// Gives the approval's id, whether it is filed now or was before.
    async fn file(
        &self,
        sandbox: &Sandbox,
        issue: Option<&str>,
        request: &AccessRequest,
        mark: &str,
    ) -> Result<String> {
        let path = format!("companies/{}/approvals", self.company);
        let listed = self.call(Method::GET, &path, None).await?;
        let all = listed.as_array().ok_or_else(|| failed("its list of approvals is no list"))?;
        // The oldest, since a copy of the mark can only come later.
        let ours = all.iter().filter(|it| it["payload"]["sandleaseMark"] == mark);
        let filed = match ours.min_by_key(|it| it["createdAt"].as_str()) {
            Some(filed) => filed.clone(),
            None => {
                let summary = format!(
                    "Sandbox {} was denied this host. Approving opens it for the rest of this run, \
                     and the agent can then send data there.",
                    sandbox.name
                );
                let payload = json!({"title": title(request), "summary": summary, "hosts": shown_hosts(request), "risks": Vec::from_iter(&request.warning), "sandleaseMark": mark});
                let body = json!({"type": "request_board_approval", "payload": payload, "issueIds": Vec::from_iter(issue)});
                self.call(Method::POST, &path, Some(body)).await?
            }
        };
        filed["id"]
            .as_str()
            .filter(|id| is_id(id))
            .map(Into::into)
            .ok_or_else(|| failed("an approval has no id"))
    }

    async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let call = async {
            let url = self.server.url().to_string();
            let url = format!("{}/api/{path}", url.trim_end_matches('/'));
            let request = Request::builder().method(method).uri(url);
            let request = request.header(header::CONTENT_TYPE, "application/json");
            let body = body.map(|it| it.to_string()).unwrap_or_default();
            let mut request = request.body(body).map_err(io::Error::other)?;
            request.headers_mut().extend(self.bearer.clone().map(|it| (header::AUTHORIZATION, it)));
            let reply = self.server.fetch(request, MAX_REPLY_BYTES).await?;
            io::Result::Ok(serde_json::from_slice(&reply)?)
        };
        let answered =
            tokio::time::timeout(ANSWER_TIME, call).await.unwrap_or_else(|late| Err(late.into()));
        answered.map_err(|error| failed(&error.to_string()))
    }
}

fn title(request: &AccessRequest) -> String {
    format!("Network access to {}", shown_hosts(request).join(", "))
}

/// Paperclip hides three long labels in a row, as many of AWS's hosts have, for being like a JWT.
fn shown_hosts(request: &AccessRequest) -> Vec<String> {
    let show = |host: &String| {
        let is_long: Vec<_> = host.split(['.', ':']).map(|label| label.len() >= 8).collect();
        let would_be_hidden = is_long.windows(3).any(|three| three == [true; 3]);
        if would_be_hidden { host.replace('.', "[.]") } else { host.clone() }
    };
    request.hosts.iter().map(show).collect()
}

fn is_id(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

fn failed(why: &str) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("cannot use Paperclip's board ({why}); check its URL and token"),
    )
}
