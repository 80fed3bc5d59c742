//! Puts a holder's access in force, by way of the hook if there is one.

use async_trait::async_trait;

use super::Leases;
use crate::approvals::Approvals;
use crate::{Access, Attachment, Holder, Result, Sandbox};

/// Decides what held sandboxes may reach beyond their holders' own rules, as grants do. Give one to
/// [`LeasesBuilder::with_egress_hook`](crate::LeasesBuilder::with_egress_hook).
#[async_trait]
pub trait EgressHook: Approvals + 'static {
    /// Calls [`set_egress`](crate::SandboxProvider::set_egress) for a holder, at an acquire and
    /// after a restart. The result is kept until the next such call or the release.
    async fn hold(&self, sandbox: &Sandbox, holder: Holder, access: &Access) -> Result<Attachment>;

    /// The sandbox has no holder any more, and is about to be parked or kept.
    async fn release(&self, sandbox: &Sandbox) -> Result<()>;

    /// The sandbox of this id is gone.
    async fn forget(&self, sandbox_id: &str) -> Result<()>;
}

impl Leases {
    /// Its sandboxes' requests for network access: the hook's, or else the provider's, if any.
    pub fn approvals(&self) -> Option<&dyn Approvals> {
        let hook = self.settings.hook.as_deref();
        hook.map(|hook| hook as &dyn Approvals).or(self.provider().approvals())
    }

    pub(super) async fn connect(
        &self,
        sandbox: &Sandbox,
        holder: Holder,
        access: &Access,
    ) -> Result<Attachment> {
        let egress = match &self.settings.hook {
            Some(hook) => hook.hold(sandbox, holder, access).await?,
            None => {
                self.provider().set_egress(sandbox, access).await.map(|()| Attachment::default())?
            }
        };
        if access.routes.is_empty() {
            return Ok(egress);
        }
        let routes = access.routes.iter().map(|it| it.clone().with_uplink(access.uplink.clone()));
        let routes =
            crate::guard::open_routes(&**self.provider(), sandbox, routes.collect()).await?;
        Ok(Attachment::new(routes.env().clone(), (egress, routes)))
    }
}
