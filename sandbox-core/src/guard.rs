//! Keeps a provider from serving a route without what must see its requests.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::{Attachment, Result, Route, Sandbox, SandboxProvider};

/// What every request of a route must pass, such as a meter.
pub trait RouteGuard: fmt::Debug + Send + Sync + 'static {
    /// Serves `route` on the host until the attachment is dropped, and gives a plain route that
    /// leads there.
    ///
    /// # Errors
    /// If it cannot be served. The lease then fails.
    fn stand_before(&self, route: Route) -> Result<(Route, Attachment)>;
}

#[derive(Clone)]
struct Guarded {
    guard: Arc<dyn RouteGuard>,
    is_vouched_for: Arc<AtomicBool>,
}

impl Route {
    /// Has a lease put `guard` before this route, unless whoever serves it
    /// [vouches for that](Self::vouch_for_guard).
    #[must_use]
    pub fn with_guard(mut self, guard: Arc<dyn RouteGuard>) -> Self {
        self.extensions.insert(Guarded { guard, is_vouched_for: Arc::default() });
        self
    }

    /// Says, while the route is being opened, that its server does the guard's work itself.
    pub fn vouch_for_guard(&self) {
        self.extensions.get::<Guarded>().inspect(|it| it.is_vouched_for.store(true, SeqCst));
    }
}

/// Opens `routes`. If the provider passed over a guard, opens them anew with it in between.
pub(crate) async fn open_routes(
    provider: &dyn SandboxProvider,
    sandbox: &Sandbox,
    mut routes: Vec<Route>,
) -> Result<Attachment> {
    for guarded in routes.iter_mut().filter_map(|it| it.extensions.get_mut::<Guarded>()) {
        // An earlier lease's provider does not speak for this one.
        guarded.is_vouched_for = Arc::default();
    }
    let opened = provider.open_routes(sandbox, &routes).await?;
    let is_passed_over = |guarded: &&Guarded| !guarded.is_vouched_for.load(SeqCst);
    let mut guards = Vec::new();
    for route in &mut routes {
        if let Some(guarded) = route.extensions.get().filter(is_passed_over) {
            let (outer, served) = guarded.guard.stand_before(route.clone())?;
            *route = outer;
            guards.push(served);
        }
    }
    if guards.is_empty() {
        return Ok(opened);
    }
    drop(opened);
    let opened = provider.open_routes(sandbox, &routes).await?;
    Ok(Attachment::new(opened.env().clone(), (opened, guards)))
}
