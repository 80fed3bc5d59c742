//! Files a sandbox's network requests on Paperclip's board, so that people decide where they
//! already do.

use http::Method;
use sandlease_gate::{ApprovalTicket, Gatekeeper};
use sandlease_sandbox_core::approvals::Decision;
use sandlease_sandbox_core::{Error, ErrorKind, Result, Sandbox, SecretString};
use serde_json::{Value, json};

use crate::ISSUE_LABEL;
use crate::api::{Api, is_id};

/// One company's board on a Paperclip server. Clones share its connections.
#[derive(Clone, Debug)]
pub struct Board {
    api: Api,
    /// The path of the company's approvals.
    approvals: String,
}

impl Board {
    /// The board of `company`. The token needs only to file and read approvals, and a server in
    /// `local_trusted` mode needs none.
    ///
    /// # Errors
    /// `InvalidInput` for a malformed URL, token or company id.
    pub fn new(url: &str, token: Option<&SecretString>, company: &str) -> Result<Self> {
        if !is_id(company) {
            let message = "a company's id has only letters, digits and `-`";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self { api: Api::new(url, token)?, approvals: format!("companies/{company}/approvals") })
    }

    /// Tries its URL and its token.
    ///
    /// # Errors
    /// `Unavailable`, with what the server said.
    pub async fn check(&self) -> Result<()> {
        self.approvals("?status=pending").await.map(drop)
    }

    /// Files each of the sandbox's pending requests once, on `issue` if given, and applies the
    /// answers. Only one call may run for a sandbox at a time.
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
        let mut looked = Ok(());
        for filing in gatekeeper.file(sandbox).await? {
            looked = looked.and(match filing.approval {
                Some(_) => self.sync(gatekeeper, &filing).await,
                None => self.post(gatekeeper, filing, issue).await,
            });
        }
        looked
    }

    /// Applies the board's answer to a filing, if it has one. Its sandbox may be gone.
    ///
    /// # Errors
    /// If the board, the store or the provider fails. Calling again is safe.
    pub async fn sync(&self, gatekeeper: &Gatekeeper, filing: &ApprovalTicket) -> Result<()> {
        let Some(approval) = &filing.approval else { return Ok(()) };
        let answer = self.call(Method::GET, &format!("approvals/{approval}"), None).await?;
        let decision = match answer["status"].as_str() {
            Some("approved")
                if answer["payload"]["hosts"] == json!(shown_hosts(filing))
                    && answer["payload"]["title"] == title(filing) =>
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
        gatekeeper.answer(filing, &decision).await
    }

    /// Puts a filing on the board, unless it is there already.
    async fn post(
        &self,
        gatekeeper: &Gatekeeper,
        mut filing: ApprovalTicket,
        issue: Option<&str>,
    ) -> Result<()> {
        // The oldest, since a copy of the mark can only come later.
        let all = self.approvals("").await?;
        let ours = all.iter().filter(|it| it["payload"]["sandleaseMark"] == filing.mark);
        let posted = match ours.min_by_key(|it| it["createdAt"].as_str()) {
            Some(posted) => posted.clone(),
            None => {
                let payload = json!({
                    "title": title(&filing), "summary": summary(&filing), "hosts": shown_hosts(&filing),
                    "risks": Vec::from_iter(&filing.warning), "sandleaseMark": filing.mark,
                });
                let mut body = json!({"type": "request_board_approval", "payload": payload, "issueIds": Vec::from_iter(issue)});
                // Paperclip wakes the agent in whose name it was filed.
                if let (Some(agent), Some(_)) =
                    (&filing.identity.agent, &filing.identity.agent_name)
                {
                    body["requestedByAgentId"] = json!(agent);
                }
                self.call(Method::POST, &self.approvals, Some(body)).await?
            }
        };
        let id = posted["id"].as_str().filter(|id| is_id(id));
        filing.approval = Some(id.ok_or_else(|| failed("an approval has no id"))?.into());
        gatekeeper.save_filing(filing).await
    }

    async fn approvals(&self, query: &str) -> Result<Vec<Value>> {
        match self.call(Method::GET, &format!("{}{query}", self.approvals), None).await? {
            Value::Array(all) => Ok(all),
            _ => Err(failed("its list of approvals is no list")),
        }
    }

    async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        self.api.call(method, path, body).await.map_err(|error| failed(&error.to_string()))
    }
}

fn title(filing: &ApprovalTicket) -> String {
    format!("Network access to {}", shown_hosts(filing).join(", "))
}

fn summary(filing: &ApprovalTicket) -> String {
    let agent = filing.identity.agent_name.as_deref().unwrap_or("An agent");
    let reach = match (filing.labels.get(ISSUE_LABEL), &filing.identity.issue) {
        (Some(name), _) => format!("runs on {name} for 24 hours"),
        (None, Some(_)) => "runs on this issue for 24 hours".to_owned(),
        (None, None) => "the rest of this run".to_owned(),
    };
    format!(
        "{agent} was denied this host. Approving opens it to {reach}. The agent can then send data there."
    )
}

/// Paperclip hides three long labels in a row, as many of AWS's hosts have, for being like a JWT.
fn shown_hosts(filing: &ApprovalTicket) -> Vec<String> {
    let show = |host: &String| {
        let is_long: Vec<_> = host.split(['.', ':']).map(|label| label.len() >= 8).collect();
        let would_be_hidden = is_long.windows(3).any(|three| three == [true; 3]);
        if would_be_hidden { host.replace('.', "[.]") } else { host.clone() }
    };
    filing.hosts.iter().map(show).collect()
}

fn failed(why: &str) -> Error {
    let message = format!("cannot use Paperclip's board ({why}); check its URL and token");
    Error::new(ErrorKind::Unavailable, message)
}
