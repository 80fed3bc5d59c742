//! Compiles the schema in Rust, so that users need no `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost_build::{Config, Method, Service, ServiceGenerator};

/// Ties each request to its method and its reply, so that no call can stray from the schema.
struct Methods;

impl ServiceGenerator for Methods {
    fn generate(&mut self, service: Service, code: &mut String) {
        for Method { proto_name, input_type, output_type, .. } in service.methods {
            let path = format!("/{}.{}/{proto_name}", service.package, service.proto_name);
            code.push_str(&format!(
                "impl super::Request for {input_type} {{ type Reply = {output_type}; \
                 const METHOD: &str = {proto_name:?}; const PATH: &str = {path:?}; }}\n",
            ));
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.open_file("boxd.proto")?;
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    fs::write(out.join("boxd.descriptor"), compiler.encode_file_descriptor_set())?;
    Config::new()
        .btree_map(["."])
        .service_generator(Box::new(Methods))
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
