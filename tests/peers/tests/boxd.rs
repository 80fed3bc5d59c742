//! The boxd double's rules, seen through the official SDK.

use sandlease_peers::{Boxd, Mode};
use serde_json::json;

#[test]
fn the_lifecycle_runs_in_every_mode() {
    for mode in [Mode::Current, Mode::Tls, Mode::Old] {
        let peer = Boxd::start(mode);
        let calls = peer.official_sdk_lifecycle();
        assert_eq!(calls[0]["method"], "CreateVm");
        assert_eq!(calls[0]["authorization"], format!("Bearer {}", peer.key()));
        assert_eq!(calls[0]["deadline_s"], 60);
        assert_eq!(calls[0]["request"]["delete_after_secs"], "900");
        let exec = calls.iter().find(|call| call["method"] == "Exec").unwrap();
        assert_eq!(exec["request"], json!({ "command": "true", "vm_id": "vm-1" }));
        let old = mode == Mode::Old;
        assert_eq!(peer.exchanges(), usize::from(old));
        assert_eq!(calls[2]["method"] == "SetDeleteAfter", old);
        assert_eq!(calls.iter().any(|call| call["method"] == "UploadFileStream"), old);
    }
}
