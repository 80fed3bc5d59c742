PRAGMA user_version = 1;
CREATE TABLE store (id TEXT NOT NULL, writes INTEGER NOT NULL) STRICT;
CREATE TABLE sweeps (place TEXT PRIMARY KEY, at_ms INTEGER NOT NULL) STRICT;
CREATE TABLE leases (
    id TEXT PRIMARY KEY, key TEXT, run TEXT, due_ms INTEGER NOT NULL, record TEXT NOT NULL
) STRICT;
CREATE INDEX leases_by_key ON leases (key) WHERE key IS NOT NULL;
CREATE INDEX leases_by_run ON leases (run) WHERE run IS NOT NULL;
CREATE INDEX leases_by_due ON leases (due_ms);
CREATE TABLE documents (
    kind TEXT NOT NULL, key TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (kind, key)
) STRICT;
CREATE TABLE logs (number INTEGER PRIMARY KEY, log TEXT NOT NULL, json TEXT NOT NULL) STRICT;
CREATE TRIGGER logs_stay BEFORE UPDATE ON logs BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER logs_last BEFORE DELETE ON logs BEGIN SELECT RAISE(ABORT, 'append only'); END;
INSERT INTO store VALUES ('00c0ffee00c0ffee', 3);
INSERT INTO leases VALUES ('5f1c0e2d9a7b3c41', 'key:nightly', 'r1', 1799280000000, '{
    "id": "5f1c0e2d9a7b3c41", "state": "parked",
    "place": {"provider": "local", "location": "/state/sandboxes"},
    "sandbox": "pc-acme-builder-gwvs73xjqv", "sandbox_id": "9d2f6b1e0c4a7358",
    "owner": "00c0ffee00c0ffee",
    "spec": {"image": "base", "cpus": 2, "gpu": false, "service_credentials": ["model"], "unconfined": false},
    "key": "key:nightly",
    "identity": {"company": "c1", "company_name": "Acme", "agent": "a1", "agent_name": "Builder", "issue": "i1", "run": "r1"},
    "labels": {"team": "infra"}, "holder_pid": 4242,
    "created_at": "2026-12-31T00:00:00.000Z", "expires_at": "2027-01-07T00:00:00.000Z",
    "not_after": "2027-02-01T00:00:00.000Z",
    "changes_inside": "r1", "stopped": true, "keep": true, "notes": {"claude.conversation": "s1"}
}');
