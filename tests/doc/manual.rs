//! Has `cargo test` compile and run the Rust blocks of the manual.

macro_rules! pages {
    ($($name:ident $path:literal,)*) => {$(
        #[doc = include_str!($path)]
        struct $name;
    )*};
}

pages! {
    Readme "../../README.md",
    Changes "../../changes/DESIGN.md",
    Leases "../../docs/leases.md",
    Naming "../../docs/naming.md",
    Providers "../../docs/providers.md",
    Runs "../../docs/runs.md",
    Shoreguard "../../shoreguard-client/DESIGN.md",
    StreamJson "../../docs/stream-json.md",
}
