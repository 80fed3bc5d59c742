//! Keeps the meter on a route that a provider serves in its own way.

use std::net::{Ipv4Addr, TcpListener};

use http::HeaderName;
use http::header::AUTHORIZATION;
use sandlease_sandbox_core::{
    Attachment, Error, ErrorKind, ProxyConfig, Result, Route, RouteGuard, random_id,
};

use crate::Gate;

/// Serves the route on the host's loopback, so that the provider forwards to a gate.
#[derive(Debug)]
pub(crate) struct Front;

impl RouteGuard for Front {
    fn stand_before(&self, mut route: Route) -> Result<(Route, Attachment)> {
        let failed = |error| {
            let message = "cannot serve the meter on the host's loopback; check the limit on files";
            Error::new(ErrorKind::Unavailable, message).with_source(error)
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        // Other users of the host can reach that port.
        let token = [random_id()?, random_id()?, random_id()?].concat();

        let mut outer = route.clone().with_uplink(ProxyConfig::default());
        outer.upstream = Route::new("", &format!("http://{address}"))?.upstream;
        outer.added_headers.clear();
        outer.extensions.clear();
        let outer = outer
            .with_credential(AUTHORIZATION, &format!("Bearer {token}").into())?
            .with_credential(HeaderName::from_static("x-api-key"), &token.as_str().into())?;

        (route.token, route.token_variable) = (Some(token.into()), None);
        let mut gate = Gate::new();
        gate.serve_route(listener, route).map_err(failed)?;
        Ok((outer, Attachment::new(Default::default(), gate)))
    }
}
