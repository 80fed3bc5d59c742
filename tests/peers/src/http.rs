//! Just enough HTTP to set a server up.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

/// The `host:port` of a URL.
pub(crate) fn address(url: &str) -> &str {
    url.split_once("://").expect("a URL with a scheme").1.trim_end_matches('/')
}

/// Sends `request`, such as `GET /healthz`, and returns the status and the body.
pub(crate) fn send(url: &str, key: &str, request: &str, body: &Value) -> io::Result<(u16, String)> {
    let host = address(url);
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let mut stream = TcpStream::connect(host)?;
    stream.set_read_timeout(Some(Duration::from_secs(120)))?;
    let authorization =
        if key.is_empty() { String::new() } else { format!("Authorization: Bearer {key}\r\n") };
    // HTTP/1.0, so that the reply is not chunked.
    let message = format!(
        "{request} HTTP/1.0\r\nHost: {host}\r\n{authorization}\
         Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(message.as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    let (head, body) = reply.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    let status = head.split(' ').nth(1).and_then(|code| code.parse().ok());
    Ok((status.ok_or(io::ErrorKind::InvalidData)?, body.to_owned()))
}
