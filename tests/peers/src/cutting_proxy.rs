//! A TCP proxy that breaks connections on demand.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use crate::http;

/// Stands between a client and a server on loopback.
#[derive(Debug)]
pub struct CuttingProxy {
    url: String,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    links: Mutex<Vec<Weak<Link>>>,
    limit: AtomicUsize,
    cuts: AtomicUsize,
    closed: AtomicBool,
}

#[derive(Debug)]
struct Link {
    ends: [TcpStream; 2],
    cut: AtomicBool,
}

impl CuttingProxy {
    /// Forwards to the server at `url`. TLS passes through untouched.
    pub fn to(url: impl AsRef<str>) -> Self {
        let target = http::address(url.as_ref()).to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = url.as_ref().split(':').next().unwrap();
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let proxy = Self { url, shared: Arc::default() };
        let shared = Arc::clone(&proxy.shared);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if shared.closed.load(SeqCst) {
                    return;
                }
                if let Ok(server) = TcpStream::connect(&target) {
                    shared.join([client, server]);
                }
            }
        });
        proxy
    }

    /// The URL to use in place of the server's.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Breaks every open connection, and loses what is in flight.
    pub fn cut(&self) {
        for link in self.shared.links.lock().unwrap().drain(..).filter_map(|link| link.upgrade()) {
            self.shared.cut(&link);
        }
    }

    /// From now on, breaks a connection once it has carried `bytes` in one direction. 0 stops this.
    pub fn cut_every(&self, bytes: usize) {
        self.shared.limit.store(bytes, SeqCst);
    }

    /// How many connections have been broken.
    pub fn cuts(&self) -> usize {
        self.shared.cuts.load(SeqCst)
    }
}

impl Drop for CuttingProxy {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.cut();
        // Wakes the accepting thread.
        let _ = TcpStream::connect(http::address(&self.url));
    }
}

impl Shared {
    fn join(self: &Arc<Self>, ends: [TcpStream; 2]) {
        let link = Arc::new(Link { ends, cut: AtomicBool::new(false) });
        self.links.lock().unwrap().push(Arc::downgrade(&link));
        for side in 0..2 {
            let (shared, link) = (Arc::clone(self), Arc::clone(&link));
            thread::spawn(move || shared.carry(&link, side));
        }
    }

    fn carry(&self, link: &Link, side: usize) {
        let (mut from, mut to) = (&link.ends[side], &link.ends[1 - side]);
        let _ = to.set_nodelay(true);
        let mut buffer = vec![0; 65536];
        let mut carried = 0;
        while let Ok(read @ 1..) = from.read(&mut buffer) {
            let room = match self.limit.load(SeqCst) {
                0 => usize::MAX,
                limit => limit.saturating_sub(carried),
            };
            if to.write_all(&buffer[..read.min(room)]).is_err() {
                break;
            }
            if read >= room {
                return self.cut(link);
            }
            carried += read;
        }
        let _ = to.shutdown(Shutdown::Write);
    }

    fn cut(&self, link: &Link) {
        if !link.cut.swap(true, SeqCst) {
            self.cuts.fetch_add(1, SeqCst);
        }
        for end in &link.ends {
            let _ = end.shutdown(Shutdown::Both);
        }
    }
}
