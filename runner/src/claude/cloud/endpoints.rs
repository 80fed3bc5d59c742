//! Each cloud's model endpoints, and its credential.

use sandlease_gate::Signer;

use super::{CloudVariables, Service};
use crate::{Error, Result};

#[cfg(feature = "bedrock")]
pub(super) fn bedrock(given: &CloudVariables) -> Result<Service> {
    let region = ["AWS_REGION", "AWS_DEFAULT_REGION"].iter().find_map(|it| given.get(it));
    let in_profile = || Signer::aws_region(given.get("AWS_PROFILE").unwrap_or("default"));
    let region = region.map(Into::into).or_else(in_profile).unwrap_or("us-east-1".into());
    let region = label("AWS_REGION", Some(&region))?;
    let mut endpoints = Vec::new();
    if given.is_on("CLAUDE_CODE_USE_BEDROCK") {
        let fips = if given.is_on("AWS_USE_FIPS_ENDPOINT") { "-fips" } else { "" };
        let urls = ["ANTHROPIC_BEDROCK_BASE_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"];
        let url = urls.iter().find_map(|it| given.get(it)).map(String::from);
        let url = url.unwrap_or(format!("https://bedrock-runtime{fips}.{region}.amazonaws.com"));
        let arns =
            ["%2F*anthropic.*", ":application-inference-profile%2F*", ":provisioned-model%2F*"];
        let arns = arns.map(|kind| format!("arn:*:bedrock:{region}:*{kind}"));
        for model in ["*anthropic.*"].into_iter().chain(arns.iter().map(String::as_str)) {
            let actions = ["invoke", "invoke-with-response-stream"];
            endpoints.extend(actions.map(|it| (url.clone(), format!("/model/{model}/{it}"))));
        }
    }
    if given.is_on("CLAUDE_CODE_USE_MANTLE") {
        let own = format!("https://bedrock-mantle.{region}.api.aws/anthropic");
        endpoints.extend(messages(given.get("ANTHROPIC_BEDROCK_MANTLE_BASE_URL").unwrap_or(&own)));
    }
    let signer = Signer::aws(region, |name| given.get(name).map(Into::into));
    let advice = format!(
        "renew your AWS login or key, as with `aws sso login`, and check that it may use the model \
         in {region}, and that the model is enabled there"
    );
    let keys = &[("AWS_BEARER_TOKEN_BEDROCK", "authorization")];
    let prefix = "ANTHROPIC_BEDROCK_REGION_PREFIX";
    let mut variables = Vec::from_iter(given.get(prefix).map(|it| (prefix.into(), it.into())));
    variables.push(("AWS_REGION".into(), region.into()));
    Ok(Service { endpoints, keys, signer, advice, variables })
}

#[cfg(feature = "vertex")]
pub(super) fn vertex(given: &CloudVariables) -> Result<Service> {
    const PROJECT: &str = "ANTHROPIC_VERTEX_PROJECT_ID";
    let project = label(PROJECT, given.get(PROJECT))?;
    let mut variables = vec![(PROJECT.to_owned(), project.to_owned())];
    let mut endpoints = Vec::new();
    let by_model = given.0.keys().filter(|name| name.starts_with("VERTEX_REGION_"));
    for name in ["CLOUD_ML_REGION"].into_iter().chain(by_model.map(String::as_str)) {
        let region = label(name, given.get(name).or(Some("us-east5")))?;
        let own = match region {
            "global" => "https://aiplatform.googleapis.com/v1".to_owned(),
            "us" | "eu" => format!("https://aiplatform.{region}.rep.googleapis.com/v1"),
            _ => format!("https://{region}-aiplatform.googleapis.com/v1"),
        };
        let url = given.get("ANTHROPIC_VERTEX_BASE_URL").unwrap_or(&own);
        let models = format!("/projects/{project}/locations/{region}/publishers/anthropic/models");
        let calls = ["count-tokens:rawPredict", "*:rawPredict", "*:streamRawPredict"];
        endpoints.extend(calls.map(|call| (url.to_owned(), format!("{models}/{call}"))));
        variables.push((name.to_owned(), region.to_owned()));
    }
    let advice = format!(
        "log in with `gcloud auth application-default login`, and check that the login may use \
         Vertex AI in {project}, and that the model is enabled there"
    );
    Ok(Service { endpoints, keys: &[], signer: Signer::google(), advice, variables })
}

#[cfg(feature = "foundry")]
pub(super) fn foundry(given: &CloudVariables) -> Result<Service> {
    const RESOURCE: &str = "ANTHROPIC_FOUNDRY_RESOURCE";
    let url = match given.get("ANTHROPIC_FOUNDRY_BASE_URL") {
        Some(url) => url.to_owned(),
        None => {
            let resource = given.get(RESOURCE).map(str::to_lowercase);
            let resource = label(RESOURCE, resource.as_deref())?;
            format!("https://{resource}.services.ai.azure.com/anthropic")
        }
    };
    let keys = &[
        ("ANTHROPIC_FOUNDRY_AUTH_TOKEN", "authorization"),
        ("ANTHROPIC_FOUNDRY_API_KEY", "x-api-key"),
    ];
    let signer = Signer::azure(|name| given.get(name).map(Into::into));
    let advice = "check ANTHROPIC_FOUNDRY_API_KEY or log in with `az login`, and check that the \
        login may use this resource";
    let endpoints = messages(&url).into();
    Ok(Service { endpoints, keys, signer, advice: advice.into(), variables: Vec::new() })
}

#[cfg(any(feature = "bedrock", feature = "foundry"))]
fn messages(url: &str) -> [(String, String); 2] {
    ["/v1/messages", "/v1/messages/count_tokens"].map(|path| (url.to_owned(), path.to_owned()))
}

/// A value that becomes part of a host or a path.
fn label<'a>(variable: &str, value: Option<&'a str>) -> Result<&'a str> {
    let is_project = variable.contains("PROJECT");
    let is_plain = |byte: u8| {
        matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-') || is_project && b".:".contains(&byte)
    };
    value.filter(|it| it.len() <= 128 && it.bytes().all(is_plain)).ok_or_else(|| {
        Error::invalid(format!(
            "set {variable} to a plain name, of small letters, digits and hyphens"
        ))
    })
}
