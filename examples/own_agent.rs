//! An agent of one's own, under the conformance suite: a shell script that calls the Messages API
//! with `curl` and `jq`, and has one tool.
//!
//! `cargo run --example own_agent`
#![allow(clippy::print_stdout)]

use std::error::Error;

use sandlease::Config;
use sandlease::runner::agent::{Control, Dialogue, Launch, lines};
use sandlease::runner::{Agent, Credential, ModelApi, Settings};
use sandlease::sandbox::Command;
use sandlease::stream_json::Line;
use serde_json::{Value, json};

/// Reads its token and its first request, and prints each block of the conversation as a line.
const SCRIPT: &str = r#"read -r token; read -r request
while :; do
    reply=$(curl -s --fail-with-body -H @<(echo "x-api-key: $token") --json @- \
        -H 'anthropic-version: 2023-06-01' "$ANTHROPIC_BASE_URL/v1/messages" <<< "$request") ||
        exec jq -c . <<< "$reply"
    jq -c '.content[]' <<< "$reply"
    call=$(jq -ce 'first(.content[] | select(.type == "tool_use"))' <<< "$reply") || break
    result=$(bash -c "$(jq -r .input.command <<< "$call")" 2>&1 | jq -Rsc --argjson call "$call" \
        '{type: "tool_result", tool_use_id: $call.id, content: .}')
    echo "$result"
    request=$(jq -sc '. as [$asked, $reply, $result] | $asked | .messages += [{role: "assistant",
        content: $reply.content}, {role: "user", content: [$result]}]' <<< "$request$reply$result")
done
echo '{"type": "end"}'"#;

#[derive(Debug)]
struct Mini;

impl Agent for Mini {
    fn name(&self) -> &'static str {
        "mini"
    }

    fn check(&self, settings: &Settings, _version: &str) -> sandlease::runner::Result<()> {
        settings.refuse("mini", &["tools", "mcpConfig", "maxTurnsPerRun", "jsonSchema"])
    }

    fn start(&self, launch: &Launch<'_>) -> (Command, Box<dyn Dialogue>) {
        let input = json!({"type": "object", "properties": {"command": {"type": "string"}}});
        let request = json!({
            "model": launch.settings.model.as_deref().unwrap_or("claude-haiku-4-5"),
            "max_tokens": 4096,
            "system": launch.system_prompt,
            "tools": [{"name": "Bash", "input_schema": input}],
            "tool_choice": {"type": "auto", "disable_parallel_tool_use": true},
            "messages": [{"role": "user", "content": launch.prompt}],
        });
        (launch.command(SCRIPT, &[]), Box::new(Talk(format!("{}\n{request}\n", launch.token()))))
    }
}

struct Talk(String);

impl Dialogue for Talk {
    fn begin(&mut self, control: &mut Control) {
        control.write(std::mem::take(&mut self.0));
        control.close();
    }

    fn read(&mut self, line: Line, _: &mut Control) -> Option<Line> {
        let block: Value = serde_json::from_slice(line.raw()).ok()?;
        let text = |key| block[key].as_str().unwrap_or_default();
        lines::of(&match text("type") {
            "text" => lines::text(text("text")),
            "tool_use" => lines::tool_use(text("id"), text("name"), &block["input"]),
            "tool_result" => lines::tool_result(text("tool_use_id"), text("content"), false),
            "end" => lines::success(),
            _ => lines::failure(block["error"]["message"].as_str()?, None),
        })
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let home = tempfile::tempdir()?;
    let runner = Config::default().with_home(home.path()).runner()?;
    let api =
        |url: &str| Ok(ModelApi::at(url, Credential::ApiKey("dummy".into()))?.with_agent(Mini));
    sandlease::testing::check_agent(&runner, api).await?;
    println!("It conforms.");
    Ok(())
}

#[test]
fn passes_the_conformance_suite() {
    main().unwrap();
}
